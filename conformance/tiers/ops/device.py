"""Checks the device's copies, memory readings and out-of-memory error."""

import gc

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotApplicable, NotRun, case, require
from ferrule.conformance.compare import FLOAT_TYPES, coarsest, require_equal, rounded
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.memory_budget import ALLOCATOR_ROUNDING, TEST_ARRAY_BYTES, mib
from ferrule.core.config import FloatType
from ferrule.core.contract.device import DType, HostArray, numpy_type

checks = Checks("ops")


@checks.add(
    "device",
    rule="`store`, `zeros` and `upload` give the values and types asked for, and `download` "
    "returns them in the same nesting",
    cause="a copy converts to the wrong type, or shares memory with its source",
)
def device(target: BackendUnderTest) -> str:
    with target.op_harness(target.config()) as harness:
        precision, device = harness.precision, harness.device
        dtypes: list[DType] = ["int32", "float32", *target.dtypes, precision.kv]
        for dtype in dict.fromkeys(dtypes):
            with case(f"store and zeros as {dtype}"):
                values = np.arange(-7, 8, dtype=np.int32).reshape(3, 5)
                source = values.astype(np.int32 if dtype == "int32" else np.float32)
                stored = device.store(source, dtype)
                source[...] = 99
                arrays = harness.get((stored, device.zeros((3, 5), dtype)))
                for actual, expected in zip(arrays, (values, 0 * values), strict=True):
                    require(actual.dtype == numpy_type(dtype), dtype, actual.dtype)
                    require_equal("array", actual.astype(np.float64), expected)
        with case("upload and download of a nested tree"):
            extremes = np.array([-(2**31), 2**24 + 1, 2**31 - 1], np.int32)
            floats = np.array([[1 + 2**-23, -np.inf]], np.float32)
            back = harness.get(device.upload((extremes, {"floats": floats, "absent": None})))
            require(back[1]["absent"] is None, "None to stay None", back[1]["absent"])
            require_equal("int32 input", back[0], extremes)
            require_equal("float32 input", back[1]["floats"], floats)
        require(
            device.fault() is None, "no fault", device.fault(), "`fault` reports a sound device"
        )
        return device.describe()


def _try_conversions(harness: OpHarness, dtype: FloatType) -> None:
    """Stores a checkpoint's tensor of each type, with values that need rounding and extremes."""
    largest = 6e4 if dtype == "float16" else 1e30
    values = harness.rng.uniform(1, 2, (3, 37)) * np.array([[1], [-(2**-13)], [2**14]])
    for source_type in FLOAT_TYPES:
        source = values.astype(numpy_type(source_type))
        source[0, :5] = np.inf, -np.inf, np.nan, 0, 6e4 if source_type == "float16" else largest
        with case(f"{source_type} stored as {dtype}"):
            cause = "the conversion truncates, saturates, or goes through a narrower type"
            stored = harness.get(harness.device.store(source, dtype))
            require_equal("array", stored.astype(np.float64), rounded(source, dtype), cause)


def _try_size(harness: OpHarness, size: int, narrow: FloatType) -> None:
    device, values = harness.device, harness.rng.integers(2**31, size=(1, size), dtype=np.int32)
    require_equal("the stored array", harness.get(device.store(values, "int32")), values)
    floats = harness.values(1, size, also=("bfloat16", narrow))
    sources: dict[FloatType, HostArray] = {
        narrow: floats,
        "float32": floats.astype(numpy_type("bfloat16")),
    }
    for dtype, source in sources.items():
        converted = harness.get(device.store(source, dtype)).astype(np.float32)
        require_equal(f"{source.dtype} stored as {dtype}", converted, floats)
    reused = "memory that an earlier array gave up is not cleared"
    require_equal("zeros", harness.get(device.zeros(values.shape, "int32")), 0 * values, reused)
    # Odd sizes put the later arrays of a packed upload at odd offsets.
    tree = values[0, :3].copy(), values, harness.random(3), harness.random(3)
    for index, actual in enumerate(harness.get(device.upload(tree))):
        require_equal(f"uploaded array {index}", actual, tree[index])


def _try_copies_in_flight(harness: OpHarness, count: int) -> None:
    device, sent = harness.device, harness.rng.integers(2**31, size=(count, 33), dtype=np.int32)
    downloads = [device.download(device.upload(row.copy())) for row in sent]
    arrived = [download.wait() for download in downloads]
    for row in sent:
        harness.get(device.upload(~row))
    cause = "a staging buffer is used again before its copy is done, or while NumPy still views it"
    require_equal("downloads", np.stack(arrived), sent, cause)


@checks.add(
    "copies",
    rule="copies of any size arrive whole, round to nearest, and never change afterwards",
    cause="a copy or a conversion is cut to a buffer's size, or arrays in one upload overlap",
)
def copies(target: BackendUnderTest) -> str:
    sizes = target.profile.cases([33, 2**16 + 1], [2**power + 1 for power in (10, 18, 20, 22, 24)])
    with target.op_harness(target.config()) as harness:
        for dtype in dict.fromkeys(["float32", *target.dtypes]):
            _try_conversions(harness, dtype)
        for size in sorted(sizes):
            with case(f"{size} values"):
                _try_size(harness, size, coarsest(*target.dtypes))
        with case("uploads and downloads in a row, before any wait"):
            _try_copies_in_flight(harness, target.profile.pick(5, 70))
    return f"up to {mib(4 * max(sizes))}"


@checks.add(
    "memory-readings",
    rule="`Device.memory` follows what is allocated and dropped, and starts a new peak each time",
    cause="the allocator's cache is counted as held, or the peak is that of the whole process",
)
def readings(target: BackendUnderTest) -> str:
    with target.op_harness(target.config()) as harness:
        device = harness.device
        gc.collect()
        before = device.memory()
        array = device.zeros((TEST_ARRAY_BYTES // 4,), "float32")
        during = device.memory()
        del array
        gc.collect()
        dropped, later = device.memory(), device.memory()
        for reading in (before, during, dropped, later):
            in_order = 0 <= reading.free <= reading.total and 0 <= reading.held <= reading.peak
            require(in_order, "0 <= free <= total and 0 <= held <= peak", reading)
            require(reading.overhead >= 0, "an overhead of at least 0", reading)
        changes = {
            "`held` while an array is alive": (during.held - before.held, TEST_ARRAY_BYTES),
            "`held` once it is dropped": (dropped.held - before.held, 0),
        }
        if not device.shares_host_memory:  # only then does the runner use the peak
            changes["`peak` over the array's life"] = dropped.peak - before.held, TEST_ARRAY_BYTES
            changes["`peak` of the next reading"] = later.peak - before.held, 0
            changes["`overhead` while an array is alive"] = during.overhead - before.overhead, 0
        for what, (change, expected) in changes.items():
            with case(what):
                close = abs(change - expected) <= ALLOCATOR_ROUNDING
                require(close, f"{mib(expected)} more than at first", mib(change))
    return f"{mib(before.total)} in all"


@checks.add(
    "out-of-memory",
    rule="`is_out_of_memory` knows the device's own error, and the device works after it",
    cause="the runtime raises its own type of error, so users get a traceback and no advice",
)
def out_of_memory(target: BackendUnderTest) -> str:
    with target.op_harness(target.config()) as harness:
        device = harness.device
        if device.shares_host_memory:
            raise NotApplicable("the device shares the host's memory")
        require(not device.is_out_of_memory(ValueError("bad shape")), "no false alarm", "one")
        rows = 2 * device.memory().total // 2**20
        try:
            array = device.zeros((rows, 2**18), "float32")
            device.memory()  # waits, in case the error comes late
        except Exception as error:
            known = device.is_out_of_memory(error)
            require(known, "the error to be recognised", f"{type(error).__name__}: {error}")
            harness.get(device.zeros((1,), "int32"))
            return type(error).__name__
        del array
    raise NotRun("the device granted twice its total memory")
