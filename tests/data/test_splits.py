import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxcnn import JaxcnnError
from jaxcnn.data import ArraySplit, FileSplit, Preprocessing, from_arrays, list_images, load

sizes, batch_sizes, hosts = st.integers(1, 50), st.integers(1, 7), st.integers(1, 3)


def numbered(count):
    return ArraySplit(np.arange(count)[:, None], np.arange(count))


@pytest.fixture
def streamed(make_images):
    paths = list_images(make_images({f"{index:02}.png": index for index in range(23)}))
    return FileSplit(paths, np.arange(23), Preprocessing((8, 8, 1)))


@given(sizes, batch_sizes, hosts)
def test_evaluation_counts_each_example_once(size, share, hosts):
    seen = []
    for host in range(hosts):
        for inputs, targets, mask in numbered(size).evaluation_batches(share * hosts, shard=(host, hosts)):
            assert inputs[:, 0].tolist() == targets.tolist()
            assert len(mask) == share
            seen += targets[mask].tolist()
    assert sorted(seen) == list(range(size))


@given(sizes, batch_sizes, hosts)
def test_the_hosts_shares_make_up_the_global_batches(size, share, hosts):
    split, batch = numbered(size), share * hosts
    whole = split.order(batch, seed=1, epoch=2)
    shares = [split.order(batch, seed=1, epoch=2, shard=(host, hosts)) for host in range(hosts)]
    np.testing.assert_array_equal(np.concatenate(shares, axis=1), whole)
    assert whole.shape == (split.steps(batch), batch)
    assert len(np.unique(whole)) == min(size, whole.size) > size - batch


def test_the_order_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        return tuple(numbered(30).order(5, seed=seed, epoch=epoch).flat)

    assert order(0, 1) == order(0, 1)
    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9


@pytest.mark.parametrize("start", [0, 3, 5])
def test_streaming_gives_what_memory_gives_from_any_step(streamed, start):
    memory = streamed.in_memory()
    expected = list(memory.batches(4, seed=3, epoch=1))[start:]
    np.testing.assert_equal(list(streamed.batches(4, seed=3, epoch=1, start=start)), expected)
    np.testing.assert_equal(list(streamed.evaluation_batches(4)), list(memory.evaluation_batches(4)))
    assert all((inputs[:, 0, 0, 0] == targets).all() for inputs, targets in expected)


def test_a_host_opens_only_its_share(streamed):
    mine = streamed.order(4, seed=0, epoch=0, shard=(1, 2))
    for index in set(range(23)) - set(mine.flat):
        streamed.paths[index].unlink()
    assert [y.tolist() for _, y in streamed.batches(4, seed=0, epoch=0, shard=(1, 2))] == mine.tolist()
    with pytest.raises(JaxcnnError, match=r"cannot read .*\.png"):
        list(streamed.batches(4, seed=0, epoch=0))
    with pytest.raises(JaxcnnError, match="multiple of the 2 host"):
        streamed.order(5, seed=0, epoch=0, shard=(0, 2))


def test_streaming_holds_a_bounded_number_of_images(streamed):
    split = FileSplit(streamed.paths[:1] * 800, np.zeros(800, int), Preprocessing((512, 512, 1)))
    next(split.evaluation_batches(1))  # the imports are not to be counted
    tracemalloc.start()
    decoded = sum(inputs.nbytes for inputs, _ in split.batches(8, seed=0, epoch=0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < decoded / 3


def test_identities_follow_the_files_and_not_their_place_or_decoding(streamed, make_images):
    def read_again():
        return FileSplit(streamed.paths, streamed.targets, Preprocessing((4, 4, 3)))

    assert len(set(streamed.identities)) == 23
    streamed.paths[0] = streamed.paths[0].rename(streamed.paths[0].with_name("moved.png"))
    assert read_again().in_memory().fingerprint() == streamed.fingerprint()
    make_images({"05.png": 99})
    assert np.flatnonzero(read_again().identities != streamed.identities).tolist() == [5]
    assert read_again().fingerprint() != streamed.fingerprint()


def test_identities_of_arrays_are_those_of_the_source():
    images = np.random.RandomState(0).randint(0, 256, (6, 8, 8), np.uint8)
    plain, resized = (
        from_arrays(x, np.arange(6), validation=0, preprocessing=steps).train.identities
        for x, steps in ((images, None), (images[::-1], Preprocessing((5, 5, 3))))
    )
    assert plain.dtype == np.uint64
    assert plain.tolist() == resized.tolist()[::-1]
    assert len(set(plain)) == 6


@pytest.mark.parametrize("chosen", [[2, 5], np.isin(np.arange(23), [2, 5])])
def test_a_subset_keeps_inputs_targets_and_identities_together(streamed, chosen):
    for part in (streamed.subset(chosen), streamed.in_memory().subset(chosen)):
        inputs, targets, _ = next(part.evaluation_batches(2))
        assert inputs[:, 0, 0, 0].tolist() == targets.tolist() == [2, 5]
        assert part.identities.tolist() == streamed.identities[[2, 5]].tolist()
    assert len(streamed.subset([])) == 0


@pytest.mark.parametrize("memory_limit", [0, 2**20])
def test_prediction_sees_exactly_what_validation_saw(tmp_path, memory_limit):
    coarse = Image.fromarray(np.random.RandomState(0).randint(0, 256, (9, 12, 3), np.uint8))
    for name in ("a/1", "a/2", "b/1", "b/2"):
        (path := tmp_path / f"{name}.jpg").parent.mkdir(exist_ok=True)
        coarse.resize((640, 480)).save(path, comment=name)  # alike, but no copies
    data = load(tmp_path, size=32, memory_limit=memory_limit)
    predicted = data.preprocessing.prepare(path)
    np.testing.assert_array_equal(next(data.validation.evaluation_batches(1))[0], predicted)
    drafted = next(data.train.batches(1, seed=0, epoch=0))[0]
    assert 0 < np.abs(drafted.astype(int) - predicted).mean() < 3
