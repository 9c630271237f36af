"""The error whose message is all that a user needs."""


class UserError(Exception):
    """Bad input or a failed precondition. The command line prints the message, without a traceback."""
