"""Holds hpcrl's Kubernetes platform. hpcrl loads it through an entry point, and never imports it by name."""
