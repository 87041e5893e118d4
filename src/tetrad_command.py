"""The entry point of the `tetrad` command. It lies outside the package, whose import of PyTorch takes seconds."""

import signal


def main() -> int:
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C then ends the process without a traceback
    from tetrad import cli

    signal.signal(signal.SIGINT, usual)
    return cli.main()
