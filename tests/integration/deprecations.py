# The value of PYTHONWARNINGS for subprocesses, which do not inherit pytest's warning filters.
DEPRECATIONS_AS_ERRORS = "error::DeprecationWarning,error::PendingDeprecationWarning"
