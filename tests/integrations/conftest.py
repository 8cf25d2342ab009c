import pytest


@pytest.fixture
def kernel_calls(monkeypatch):
    """The specs that transformers' layers have sent to a kernel, so that their eager code cannot pass in its place."""
    from attnrewrite.functional import changing

    specs, attend = [], changing.attend

    def counted(spec, *args, **kwargs):
        specs.append(spec)
        return attend(spec, *args, **kwargs)

    monkeypatch.setattr(changing, "attend", counted)
    return specs
