"""DI-engine's configs and DIJobs in, a native config out. DI-engine itself is never imported."""

from hpcrl.compat.keys import Finding, Translation
from hpcrl.compat.translation import is_foreign, translate

__all__ = ["Finding", "Translation", "is_foreign", "translate"]
