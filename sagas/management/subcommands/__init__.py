"""One module for each ``manage.py sagas`` subcommand, with ``HELP``, ``add_arguments`` and ``run_subcommand``."""
