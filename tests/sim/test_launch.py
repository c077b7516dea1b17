import pytest

from sparsetir import SimulationError
from tests.sim.harness import fault_of, floats, run

KIB = 1024


@pytest.mark.parametrize(
    ("legal", "illegal", "reason"),
    [
        ({"block": (32, 32, 1)}, {"block": (32, 33, 1)}, "1056 threads, and the limit is 1024"),
        ({"block": (1, 1, 64)}, {"block": (1, 1, 65)}, r"the block \(1, 1, 65\)"),
        ({"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}, r"the grid \(1, 65536, 1\)"),
        ({"grid": 65536}, {"grid": 2**31}, r"the grid \(2147483648, 1, 1\)"),
        ({"grid": 1}, {"grid": 0}, r"the grid \(0, 1, 1\)"),
        ({"bound": 64, "block": 64}, {"block": 65}, "65 threads, and the limit is 64"),
        ({"dynamic": 48 * KIB}, {"dynamic": 48 * KIB + 1}, "49153 bytes of dynamic shared"),
        ({"dynamic": 163 * KIB, "allow": 163 * KIB}, {"allow": 164 * KIB}, "asks for 167936"),
    ],
)
def test_limits(legal, illegal, reason):
    body, y = "atomicExch(Y, 1);", floats(1)
    with pytest.raises(SimulationError, match=f"invalid launch of kernel kernel: .*{reason}"):
        run(body, **{"block": 1, **legal, **illegal}, Y=y)
    run(body, **{"block": 1, **legal}, Y=y)
    assert y[0] == 1


def test_static_and_dynamic_shared_memory_share_one_limit():
    body = "\n__shared__ float S[8192];\nS[t] = 0;"
    run(body, dynamic=16 * KIB)
    with pytest.raises(SimulationError, match="too much shared memory: S"):
        run(body, dynamic=16 * KIB + 1)


def test_too_much_local_memory():
    report = fault_of("if (bad) {\nalignas(4) float L[131073];\n}\nalignas(4) float M[131072];")
    assert "too much local memory: L" in report
