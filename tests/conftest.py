import collections
import gc
import os

import pytest

# The simulator multiplies many small matrices, and threads of parallel test workers would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)  # Tracing makes so many objects that collections would take a tenth of the time.

ARCHS = {"sm90": "sm_90a", "sm100": "sm_100a"}


def card():
    """The marker that this machine's GPU answers to, if any."""
    import torch

    from cutekit._architectures import ARCHITECTURES

    if not torch.cuda.is_available():
        return None
    arch = "sm_{}{}a".format(*torch.cuda.get_device_capability())
    return ARCHITECTURES[arch].family if arch in ARCHITECTURES else arch


def mark_unsampled_as_slow(items):
    """Of a sweep that is marked `sample(n)`, every nth case runs by default. The others are slow, except on a card."""
    seen = collections.Counter()
    for item in items:
        sample = item.get_closest_marker("sample")
        if sample and not any(map(item.get_closest_marker, ("slow", *ARCHS))):
            if seen[item.function] % sample.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_runtest_setup(item):
    wanted = [name for name in ARCHS if item.get_closest_marker(name)]
    if wanted and card() not in wanted:
        pytest.skip(f"needs an {' or '.join(wanted)} GPU; this machine has {card() or 'none'}")


def pytest_generate_tests(metafunc):
    """`device` runs a test for each architecture: on the card if it is that one, else in the simulator."""
    if "device" in metafunc.fixturenames:
        only, slow = map(metafunc.definition.get_closest_marker, ("only", "slow_on"))
        marks = {
            name: [pytest.mark.simulated] + [pytest.mark.slow] * bool(slow and name in slow.args) for name in ARCHS
        }
        params = [
            pytest.param(name, id=name, marks=getattr(pytest.mark, name))
            if name == card()
            else pytest.param(name, id=f"simulated-{name}", marks=marks[name])
            for name in (only.args if only else ARCHS)
        ]
        metafunc.parametrize("device", params, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """An `only` marker on one parameter of a test narrows `device` for that parameter."""

    def is_covered(item):
        only = item.get_closest_marker("only")
        return not only or "device" not in item.fixturenames or item.callspec.params["device"] in only.args

    items[:] = filter(is_covered, items)
    mark_unsampled_as_slow(items)


@pytest.fixture
def device(request):
    import torch

    torch.manual_seed(0)
    if request.param == card():
        yield torch.device("cuda", torch.cuda.current_device())
        torch.cuda.synchronize()
    else:
        from cutekit import sim

        with sim.device(ARCHS[request.param]):
            yield torch.device("cpu")
