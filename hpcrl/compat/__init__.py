"""This package translates DI-engine's configs and DIJobs to native configs. It never imports DI-engine."""

from hpcrl.compat.keys import Finding, Translation
from hpcrl.compat.translation import is_foreign, translate

__all__ = ["Finding", "Translation", "is_foreign", "translate"]
