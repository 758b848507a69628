"""Getting in to workers with the system's ssh.

`access` chooses an address, a user, keys and a host key for each try, and learns from those that fail.
`client` turns that choice into a command line, in which the user's own settings come first.
"""

from .access import Access, Ssh
from .failures import FAILED, SshFailure

__all__ = ["FAILED", "Access", "Ssh", "SshFailure"]
