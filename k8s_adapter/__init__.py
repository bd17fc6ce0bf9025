"""hpcrl on Kubernetes. hpcrl finds it by an entry point, and never imports it."""
