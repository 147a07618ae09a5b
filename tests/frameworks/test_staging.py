"""The way between main memory and a device: on a GPU, and on a simulated device that counts and delays its copies."""

import contextlib
import threading

import numpy as np
import pytest
import torch

import tensorstore_ckpt as tc
from support import assert_same, run_python
from tensorstore_ckpt.arrays.staging import SLOT_BYTES
from tensorstore_ckpt.frameworks import torch_tensors
from tensorstore_ckpt.frameworks.torch_staging import CudaBus


class SimulatedBus(CudaBus):
    """The device is the CPU. As on a GPU, nothing that a stream is given happens until someone waits for it."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.slots, self.crossings, self.marking_threads = [], [], set()
        self._callers_work, self._done, self._lock, self._side = [], 0, threading.Lock(), threading.local()

    def later(self, work):
        """Gives `work` to the caller's stream."""
        self._callers_work.append(work)

    def pinned(self, nbytes):
        self.slots.append(np.full(nbytes, 0xAB, np.uint8))
        return self.slots[-1]

    def mark(self):
        self.marking_threads.add(threading.current_thread())
        return len(self._callers_work)

    def copy(self, host, parcels, offsets, to_device):
        self.crossings.append((to_device, host.nbytes))
        super().copy(host, parcels, offsets, to_device)

    @contextlib.contextmanager
    def side_stream(self, marks):
        self._side.copies = []
        yield
        with self._lock:
            while self._done < max(marks):
                self._callers_work[self._done]()
                self._done += 1
        for target, source in self._side.copies:
            target.copy_(source)

    def enqueue(self, target, source):
        self._side.copies.append((target, source))

    def add(self, array, positions, steps):
        self.crossings.append((True, positions.nbytes + steps.nbytes))
        self._wait_for(array.ready)
        super().add(array, positions, steps)

    def checksum(self, array):
        self._wait_for(array.ready)
        return super().checksum(array)

    def _wait_for(self, mark):
        """These compute at once, and not when the stream is waited for."""
        with self.side_stream([mark]):
            pass

    def traffic(self):
        """The bytes fetched and sent since the last call."""
        crossings, self.crossings = self.crossings, []
        return tuple(sum(nbytes for to_device, nbytes in crossings if to_device is up) for up in (False, True))


@pytest.fixture
def bus(monkeypatch):
    simulated = SimulatedBus()
    monkeypatch.setattr(torch_tensors, "bus_to", lambda device: None if device is None else simulated)
    return simulated


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return "cuda" if request.param == "cuda" else request.getfixturevalue("bus").device


@pytest.fixture
def later(request, device):
    """Gives the caller's stream work that is not done on return."""
    if device != "cuda":
        yield request.getfixturevalue("bus").later
        return

    def after_a_delay(work):
        torch.cuda._sleep(200_000_000)
        work()

    with torch.cuda.stream(torch.cuda.Stream()):
        yield after_a_delay


def mixed_state(device):
    large = torch.randn(3000, 1100).bfloat16().to(device)
    own = {
        "large": large,
        "rows": torch.randn(2, 1_300_000).to(device),
        "scalar": torch.tensor(7).to(device),
        "empty": torch.zeros(0, 3).to(device),
        "complex": torch.randn(5, 3, dtype=torch.complex128).to(device),
        "turned": torch.randn(700, 900).to(device).T,
        "flags": (torch.rand(37) > 0.5).to(device),
    }
    return own | {f"bias{n}": torch.randn(n + 1).half().to(device) for n in range(100)}


def on_host(state):
    return {name: tensor.cpu().clone() for name, tensor in state.items()}


@pytest.mark.parametrize(
    "options", [{"threads": 1}, {"threads": 4}, {"chunk_size": 2 * SLOT_BYTES}, {"chunk_size": 20_000, "codec": "none"}]
)
def test_values_cross_unchanged(device, options):
    state = mixed_state(device)
    state |= {"tied": state["large"], "every other": state["large"][::2, 1::3], "conj": state["complex"].conj()}
    state["sparse"] = torch.eye(5).to_sparse().to(device)
    data = tc.dumps(state, **options)
    assert_same(tc.loads(data), on_host(state))
    loaded = tc.loads(data, device=device, threads=options.get("threads"))
    assert_same(loaded, state)
    assert {tensor.device for tensor in loaded.values()} == {state["large"].device}
    assert loaded["tied"] is loaded["large"]
    assert_same(tc.loads(data, device=device, dtype="float32", select="large"), {"large": state["large"].float()})


def test_a_mapped_load_reaches_the_device(device, tmp_path):
    state = mixed_state(device)
    tc.save(state, tmp_path / "x", codec="none")
    assert_same(tc.load(tmp_path / "x", device=device, mmap=True), state)


def test_fills_and_deltas_write_in_place(device):
    old, new, live = (mixed_state(device) for _ in range(3))
    new["large"] = old["large"] * 1.01
    addresses, version = [tensor.data_ptr() for tensor in live.values()], live["large"]._version
    tc.restore(tc.loads(tc.dumps(tc.capture(state=old))), state=live)
    assert_same(live, old)
    assert live["large"]._version > version
    delta = tc.dumps(new, base=old)
    assert_same(tc.loads(delta, base=live, device=device), new)
    tc.apply(delta, live)
    assert_same(live, new)
    assert [tensor.data_ptr() for tensor in live.values()] == addresses


def test_a_module_takes_its_own_type_and_another(device):
    saved = torch.nn.Linear(900, 700).bfloat16()
    for dtype in (torch.bfloat16, torch.float32):
        model = torch.nn.Linear(900, 700).to(device, dtype)
        tc.load_into(model, tc.dumps(saved.state_dict()))
        assert_same(model.weight.data.cpu(), saved.weight.data.to(dtype))
        assert_same(
            tc.open(tc.dumps(saved.state_dict()))["bias"].read(out=model.bias.data, dtype=dtype), model.bias.data
        )


@pytest.mark.parametrize("save", [tc.save, lambda *arguments: tc.save_async(*arguments).result()])
def test_a_save_waits_for_the_callers_stream(device, later, save, tmp_path):
    state = {"large": torch.zeros(3 << 20, device=device), "small": torch.zeros(5, device=device)}
    later(lambda: [tensor.add_(1) for tensor in state.values()])
    save(state, tmp_path / "x")
    assert [set(values) for values in tc.load(tmp_path / "x", "numpy").values()] == [{1}, {1}]


def test_a_fill_comes_after_the_callers_work(device, later):
    saved, model = torch.nn.Linear(900, 700), torch.nn.Linear(900, 700).to(device)
    data, seen = tc.dumps(saved.state_dict()), []
    later(lambda: seen.append(model.weight.data.zero_().clone()))
    tc.load_into(model, data)
    assert_same(model.weight.data.cpu(), saved.weight.data)
    assert not seen[0].any()


def test_a_snapshot_is_whole_on_return(device, tmp_path):
    state = mixed_state(device)
    expected, pending = on_host(state), tc.save_async(state, tmp_path / "x")
    for tensor in state.values():
        tensor.zero_()
    pending.result()
    assert_same(tc.load(tmp_path / "x"), expected)


def test_each_byte_crosses_once_through_a_few_slots(bus, tmp_path):
    old = {name: torch.randn(2048, 1024) for name in "abc"}
    new, size = {name: tensor * 1.001 for name, tensor in old.items()}, 24 << 20
    tc.save(old, tmp_path / "old", threads=8)
    assert bus.traffic() == (size, 0)
    tc.load(tmp_path / "old", device="cpu", threads=8)
    assert bus.traffic() == (0, size)
    delta = tc.dumps(new, base=old, threads=8)
    assert bus.traffic() == (2 * size, 0)
    tc.loads(delta, base=old, threads=8)
    assert bus.traffic() == (size, 0)
    tc.apply(delta, old, threads=8)  # It checks everything before it writes anything.
    assert bus.traffic() == (size, size)
    assert_same(old, new)
    assert len(bus.slots) <= 2 * 8
    assert bus.marking_threads == {threading.current_thread()}


def _nudge(state, step):
    for tensor in state.values():
        if tensor.is_floating_point() and tensor.ndim and tensor.numel():
            tensor[step::50] = tensor[step::50].float().mul(1.01).to(tensor.dtype)


@pytest.mark.parametrize("chunks", [(), tc.Rule("large", chunks=(700, 300))], ids=["rows", "tiles"])
def test_a_follower_on_a_device(device, tmp_path, chunks):
    trainer, worker = mixed_state(device), mixed_state(device)
    worker["large"] = worker["large"].T.contiguous().T
    part = {"large": torch.zeros_like(worker["large"][100:, 200:900])}
    followers = tc.Follower(tmp_path, worker), tc.Follower(tmp_path, part, slices={"large": np.s_[100:, 200:900]})
    with tc.Publisher(tmp_path, rules=chunks) as publisher:
        for version in range(1, 6):
            _nudge(trainer, version % 2)
            publisher.publish(trainer)
            if version != 3:
                assert [follower.update() for follower in followers] == [version] * 2
                assert_same((worker, part["large"]), (trainer, trainer["large"][100:, 200:900]))
        worker["large"][5, 5] += 1
        publisher.publish(trainer)
    with pytest.warns(tc.CheckpointWarning, match="'large' has been changed"):
        followers[0].update()
    assert_same(worker, trainer)
    followers[1].fetch()
    part["large"][5, 5] += 1
    with pytest.warns(tc.CheckpointWarning, match="'large' has been changed"):
        followers[1].update()
    assert_same(part["large"], trainer["large"][100:, 200:900])


def test_an_update_comes_after_the_callers_work(device, later, tmp_path):
    trainer, worker, seen = {"w": torch.ones(900, 700)}, {"w": torch.zeros(900, 700, device=device)}, []
    follower = tc.Follower(tmp_path, worker)
    with tc.Publisher(tmp_path) as publisher:
        publisher.publish(trainer)
        follower.update()
        trainer["w"][0] = 2
        publisher.publish(trainer)
    follower.fetch()
    later(lambda: seen.append(worker["w"].clone()))
    follower.update()
    assert (seen[0].max().item(), worker["w"].max().item()) == (1, 2)


def test_only_the_changes_cross_to_a_follower(bus, tmp_path):
    trainer, worker = {"w": torch.randn(2000, 1000).bfloat16()}, {"w": torch.zeros(2000, 1000).bfloat16()}
    follower = tc.Follower(tmp_path, worker)
    with tc.Publisher(tmp_path) as publisher:
        for traffic in ((0, 4_000_000), (0, 20_000 * 10)):  # A position and a step for each change.
            trainer["w"].view(torch.int16)[:, ::100] += 1
            publisher.publish(trainer)
            bus.traffic()
            follower.update()
            assert bus.traffic() == traffic
    assert_same(worker, trainer)


def test_small_tensors_travel_together(bus, tmp_path):
    state = {str(n): torch.full((16,), n) for n in range(2000)}
    tc.save(state, tmp_path / "x")
    tc.save_async(state, tmp_path / "y").result()
    assert len(bus.crossings) == 2
    assert_same(tc.load(tmp_path / "x", device="cpu"), state)
    assert 3 <= len(bus.crossings) <= 5


def test_a_subclass_is_filled_whatever_its_indexing_gives(device, tmp_path):
    class Copying(torch.Tensor):
        def __getitem__(self, index):
            return super().__getitem__(index).clone()

    live = torch.zeros(3, device=device).as_subclass(Copying)
    with tc.CheckpointManager(tmp_path) as run:
        run.save(1, {"w": torch.arange(3.0)})
        run.load(into={"w": live})
    assert live.tolist() == [0, 1, 2]


@pytest.mark.parametrize("lacking", ["device", "pinned"])
def test_values_cross_with_no_memory_to_spare(bus, monkeypatch, lacking):
    def refuse(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    state = mixed_state("cpu")
    monkeypatch.setattr(*((torch, "empty_like") if lacking == "device" else (bus, "pinned")), refuse)
    loaded = tc.loads(tc.dumps(state), device="cpu")
    monkeypatch.undo()
    assert_same(loaded, state)


def test_a_failed_copy_fails_the_save(bus, monkeypatch, tmp_path):
    def enqueue(target, source):
        raise RuntimeError("CUDA error: an illegal memory access")

    monkeypatch.setattr(bus, "enqueue", enqueue)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tc.save({"w": torch.ones(1 << 20)}, tmp_path / "x")
    assert not list(tmp_path.iterdir())


def test_a_base_that_comes_whole_is_fetched_once_by_the_caller(monkeypatch):
    import jax

    from tensorstore_ckpt.frameworks import jax_arrays

    old, fetch, threads = jax.numpy.arange(4 << 20, dtype="float32"), jax_arrays._fetch, []
    delta = tc.dumps({"w": old.at[::1000].add(1)}, base={"w": old})
    monkeypatch.setattr(jax_arrays, "_fetch", lambda value: threads.append(threading.current_thread()) or fetch(value))
    assert np.array_equal(tc.loads(delta, base={"w": old}, threads=8)["w"], old.at[::1000].add(1))
    assert threads == [threading.current_thread()]


@pytest.mark.slow
def test_a_jax_save_leaves_no_copy_on_the_host(tmp_path):
    code = """
        import sys, tracemalloc, jax, numpy as np, tensorstore_ckpt as tc
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
        values = np.arange(1 << 22, dtype=np.float32).reshape(2048, -1)
        specs = [PartitionSpec("x", "y"), PartitionSpec(None, "y"), PartitionSpec()]
        state = [jax.device_put(values, NamedSharding(mesh, spec)) for spec in specs]
        tracemalloc.start()
        tc.save(state, sys.argv[1])
        print(tracemalloc.get_traced_memory()[0] < values.nbytes / 2)
        print([np.array_equal(loaded, values) for loaded in tc.load(sys.argv[1], "numpy")])
    """
    printed = run_python(code, tmp_path / "x", env={"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})
    assert printed == "True\n[True, True, True]\n"
