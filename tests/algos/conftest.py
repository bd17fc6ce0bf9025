import pytest


@pytest.fixture
def only_traced(monkeypatch):
    import torch
    from capture import Tracer  # which imports the compiler, and so takes seconds

    from hpcrl.learning import compiler

    tracer = Tracer()
    monkeypatch.setattr(torch._inductor, "compile", tracer.compile)
    monkeypatch.setattr(compiler, "_trial", torch.compiler.disable(torch.sin))
    return tracer
