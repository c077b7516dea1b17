from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sparsetir.torch._plan_cache import PlanCache


def test_equal_content_shares_a_plan(device):
    cache, edges = PlanCache(), torch.arange(12, device=device).view(2, 6)
    plan = cache.get([edges], "a", object)
    assert cache.get([edges.clone()], "a", object) is plan
    assert cache.get([edges.t().contiguous().t()], "a", object) is plan
    assert cache.structure(edges) is cache.structure(edges.clone())
    for arrays in ([edges.view(3, 4)], [edges.int()], [edges + 1], [edges, edges]):
        assert cache.get(arrays, "a", object) is not plan
    assert cache.get([edges], "b", object) is not plan


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, lambda x: x.numpy()])
def test_an_edit_is_noticed(alias, inference):
    cache = PlanCache()
    with torch.inference_mode(inference):
        edges = torch.zeros(2, 1000, dtype=torch.long)
        assert cache.get([edges], (), edges.sum) == 0
        alias(edges)[1, -1] = 7
        found = cache.get([edges], (), edges.sum)
    assert found == 7 and not found.is_inference()


def test_numpy_arrays_and_empty_ones():
    cache, array = PlanCache(), np.arange(6)
    array.flags.writeable = False
    for given in (array, array[::-1], array[:0]):
        assert cache.get([given], (), object) is cache.get([given.copy()], (), object)
    assert len(cache) == 3


def test_the_least_recently_used_plan_goes():
    cache, graphs = PlanCache(most_plans=2), [torch.tensor([k]) for k in range(3)]
    first, second = (cache.get([graph], (), object) for graph in graphs[:2])
    cache.get([graphs[0]], (), object)
    cache.get([graphs[2]], (), object)
    assert len(cache) == 2 and cache.get([graphs[0]], (), object) is first
    assert cache.get([graphs[1]], (), object) is not second


def test_bytes_are_bounded_but_for_the_latest_structure():
    cache = PlanCache(most_bytes=1000)
    for k in range(20):
        cache.get([torch.full((10,), k)], (), object, lambda _: 220)
    assert (len(cache), cache.nbytes) == (3, 900)
    large = torch.arange(1000)
    plans = [cache.get([large], k, object) for k in range(2)]
    assert len(cache) == 2 and plans == [cache.get([large], k, object) for k in range(2)]
    cache.clear()
    assert (len(cache), cache.nbytes) == (0, 0)


def test_threads_get_the_plans_of_their_own_arrays():
    cache = PlanCache(most_plans=4)

    def look_up(k):
        return cache.get([torch.full((100,), k % 7)], (), lambda: k % 7, lambda _: 0)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(look_up, range(2000))) == [k % 7 for k in range(2000)]
    assert (len(cache), cache.nbytes) == (4, 4 * 800)
