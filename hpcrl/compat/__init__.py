"""This package translates DI-engine's configs and DIJobs to native configs. It never imports DI-engine."""
