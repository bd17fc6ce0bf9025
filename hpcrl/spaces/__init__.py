"""Describes an env's observation and action spaces as plain data that can be sent and stored."""
