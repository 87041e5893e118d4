"""`tetrad bench`: checks each case against float64, then times it beside the hardware floor and a rival."""
