"""The docs' tables and chart, made from the saved runs."""
