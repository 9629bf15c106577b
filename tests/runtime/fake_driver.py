"""A stand-in for libcuda with several unlike GPUs, loaded with `pytest -p fake_driver`.

The real cuda.bindings call it through the C ABI, so a wrong argument, structure or context fails here as it would on
a GPU. Device memory is host memory, and a launch reads its parameter table and runs the simulator.
"""

import ctypes
import itertools
import json
import re
import subprocess
import tempfile
import threading
import traceback
import zlib
from ctypes import c_int, c_uint, c_uint64
from typing import NamedTuple

import numpy as np

SHIM = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
  *function = __builtin_strcmp(name, "cuGetProcAddress") ? lookup(name) : (void *)cuGetProcAddress_v2;
  if (status) *status = !*function;
  return 0;
}
"""
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE = 1, 2, 201, 400
INVALID_CLUSTER_SIZE = 912
SMS = 4


class Card(NamedTuple):
    sm: int
    shared_bytes: int
    sms: int = SMS
    pools: bool = True
    cubins: tuple = ()  # the other architectures whose cubins it runs


CARDS = {
    "H100": Card(90, 232448),
    "RTX 3090": Card(86, 101376, pools=False),
    "RTX 4090": Card(89, 101376),
    "B200": Card(100, 232448),
    "future": Card(112, 232448, cubins=(110,)),  # which NVRTC has never heard of
    "H100 slice": Card(90, 232448, sms=7),
    "RTX 5090": Card(120, 101376),
    "far future": Card(150, 101376),
}
DEVICES = list(CARDS.values())
CONTEXTS = tuple(0xC000 + 0x100 * i for i in range(len(CARDS)))

entries, launches_by_table, lock, local = {}, {}, threading.RLock(), threading.local()
handles, serial = {}, itertools.count(0x7F00_0000_1000, 16)  # above 32 bits, so that truncation shows
allocations = {}  # address -> (memory, device)
log = []  # (name, arguments), and ("launched", name, device, stream, dependent)
failures = {}  # name -> the status that it is to give
capturing = set()
graphs = {}  # stream -> the work that it has captured
clock = 0.0  # milliseconds, which pass only while a kernel runs
microseconds = lambda program, grid: 1.0  # noqa: E731
scramble = 0  # makes tensor maps as opaque as they are documented to be


class Refusal(Exception):
    pass


def need(condition, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status)


def entry(signature, context=True):
    """`signature` has an `i` for each 32-bit argument and a `p` for each 64-bit one."""

    def register(function):
        def call(*args):
            try:
                with lock:
                    log.append((function.__name__, args))
                    need(function.__name__ not in failures, failures.get(function.__name__))
                    need(stack() or not context, INVALID_CONTEXT)
                    function(*args)
            except Refusal as refusal:
                return refusal.args[0]
            except BaseException:
                traceback.print_exc()
                return 719
            return 0

        types = [c_uint if letter == "i" else c_uint64 for letter in signature]
        entries[function.__name__] = ctypes.CFUNCTYPE(c_int, *types)(call)
        return function

    return register


def stack():
    return local.__dict__.setdefault("stack", [])


def current():
    return CONTEXTS.index(stack()[-1])


def put(address, value, kind=c_int):
    kind.from_address(address).value = value


def get(address, kind, count):
    return list((kind * count).from_address(address))


def create(address, value):
    handle = next(serial)
    handles[handle] = value
    put(address, handle, c_uint64)


def check_stream(stream):
    need(stream <= 2 or handles.get(stream) == ("stream", current()), INVALID_HANDLE)


def queue(stream, work):
    """Do the work now, or else add it to the graph that the stream is capturing."""
    graphs[stream].append(work) if stream in graphs else work()


def owner(address, size=1):
    found = [device for start, (data, device) in allocations.items() if start <= address <= start + len(data) - size]
    need(found)
    return found[0]


@entry("i", context=False)
def cuInit(flags):
    need(flags == 0)


@entry("p", context=False)
def cuDriverGetVersion(out):
    put(out, 13000)


@entry("p", context=False)
def cuDeviceGetCount(out):
    put(out, len(CONTEXTS))


@entry("pi", context=False)
def cuDeviceGet(out, ordinal):
    need(ordinal < len(CONTEXTS), 101)
    put(out, ordinal)


@entry("pii", context=False)
def cuDeviceGetName(out, length, device):
    ctypes.memmove(out, b"Fake GPU\0", 9)


@entry("pi", context=False)
def cuDeviceTotalMem(out, device):
    put(out, 2**33, c_uint64)


@entry("pii", context=False)
def cuDeviceGetAttribute(out, attribute, device):
    card = DEVICES[device]
    values = {16: card.sms, 75: card.sm // 10, 76: card.sm % 10, 97: card.shared_bytes, 115: card.pools}
    put(out, (values | {38: 1024, 87: 2 if card.sm in (90, 100) else 64})[attribute])  # L2's size; float64's slowness


@entry("pi", context=False)
def cuDevicePrimaryCtxRetain(out, device):
    put(out, CONTEXTS[device], c_uint64)


@entry("p", context=False)
def cuCtxGetCurrent(out):
    put(out, stack()[-1] if stack() else 0, c_uint64)


@entry("p")
def cuCtxGetDevice(out):
    put(out, current())


@entry("p", context=False)
def cuCtxPushCurrent(context):
    need(context in CONTEXTS, INVALID_CONTEXT)
    stack().append(context)


@entry("p")
def cuCtxPopCurrent(out):
    put(out, stack().pop(), c_uint64)


@entry("p", context=False)
def cuThreadExchangeStreamCaptureMode(mode):
    before, local.mode = getattr(local, "mode", 0), get(mode, c_int, 1)[0]
    need(local.mode in (0, 1, 2))
    put(mode, before)


@entry("pp")
def cuModuleLoadData(out, image):
    card = DEVICES[current()]
    if ctypes.string_at(image, 4) == b"\x7fELF":
        need(ctypes.string_at(image, 64)[49] in (card.sm, *card.cubins), 209)  # the architecture, in the ELF flags
    else:
        plain = re.search(rb"^\.target sm_(\d+)$", ctypes.string_at(image), re.MULTILINE)
        need(plain and int(plain[1]) <= card.sm, 200)
    create(out, ("module", current()))


@entry("ppp")
def cuModuleGetFunction(out, module, name):
    need(handles.get(module) == ("module", current()), INVALID_HANDLE)
    create(out, {"name": ctypes.string_at(name).decode(), "device": current(), "shared": 48 * 1024})


@entry("pii")
def cuFuncSetAttribute(function, attribute, value):
    need(attribute == 8 and value <= DEVICES[current()].shared_bytes)
    handles[function]["shared"] = value


@entry("ppp")
def cuOccupancyMaxActiveClusters(out, function, config):
    from cuda.bindings import driver

    card, config = DEVICES[current()], driver.CUlaunchConfig(config)
    attribute = driver.CUlaunchAttribute(get(config.getPtr() + 40, c_uint64, 1)[0])
    need(int(attribute.id) == 4 and config.sharedMemBytes <= handles[function]["shared"])
    need(attribute.value.clusterDim.x <= card.sms, INVALID_CLUSTER_SIZE)
    put(out, card.sms * ((card.shared_bytes + 1024) // (config.sharedMemBytes + 1024)) // attribute.value.clusterDim.x)


@entry("pp")
def cuMemAlloc(out, size):
    need(size)
    need(size < 2**33, OUT_OF_MEMORY)
    data = np.full(size + 256, 255, np.uint8)
    data = data[-data.ctypes.data % 256 :][:size]
    allocations[data.ctypes.data] = data, current()
    put(out, data.ctypes.data, c_uint64)


@entry("ppp")
def cuMemAllocAsync(out, size, stream):
    need(DEVICES[current()].pools, 801)
    check_stream(stream)
    cuMemAlloc(out, size)


@entry("p")
def cuMemFree(address):
    need(address in allocations)
    allocations.pop(address)[0][:] = 255


@entry("pp")
def cuMemFreeAsync(address, stream):
    check_stream(stream)
    cuMemFree(address)


@entry("pppp")
def cuMemcpyHtoDAsync(to, source, size, stream):
    check_stream(stream)
    need(owner(to, size) == current())
    ctypes.memmove(to, source, size)


@entry("pppp")
def cuMemcpyDtoHAsync(to, source, size, stream):
    check_stream(stream)
    need(owner(source, size) == current())
    ctypes.memmove(to, source, size)


@entry("pppp")
def cuMemcpyDtoDAsync(to, source, size, stream):
    check_stream(stream)
    need(owner(to, size) == owner(source, size) == current())
    ctypes.memmove(to, source, size)


@entry("pipp")
def cuMemsetD32Async(to, value, count, stream):
    check_stream(stream)
    need(owner(to, 4 * count) == current())
    queue(stream, lambda: np.ctypeslib.as_array((c_uint * count).from_address(to)).fill(value))


@entry("pip", context=False)
def cuPointerGetAttribute(out, attribute, address):
    need(attribute == 9)
    put(out, owner(address))


@entry("pi")
def cuStreamCreate(out, flags):
    create(out, ("stream", current()))


@entry("p")
def cuStreamDestroy(stream):
    del handles[stream]


@entry("p")
def cuStreamSynchronize(stream):
    check_stream(stream)
    need(stream not in capturing, 900)


@entry("pp")
def cuStreamIsCapturing(stream, out):
    check_stream(stream)
    put(out, stream in capturing)


@entry("pi")
def cuStreamBeginCapture(stream, mode):
    capturing.add(stream)
    graphs[stream] = []


@entry("pp")
def cuStreamEndCapture(stream, out):
    capturing.remove(stream)
    create(out, ("graph", graphs.pop(stream)))


@entry("ppp")
def cuGraphInstantiateWithFlags(out, graph, flags):
    create(out, handles[graph])


@entry("pp")
def cuGraphLaunch(graph, stream):
    for work in handles[graph][1]:
        work()


@entry("p")
def cuGraphDestroy(graph):
    del handles[graph]


@entry("p")
def cuGraphExecDestroy(graph):
    del handles[graph]


@entry("ppp")
def cuEventElapsedTime(out, start, end):
    put(out, handles[end][2] - handles[start][2], ctypes.c_float)


@entry("pi")
def cuEventCreate(out, flags):
    create(out, ["event", None, None])


@entry("pp")
def cuEventRecord(event, stream):
    check_stream(stream)
    handles[event][1:] = stream, clock


@entry("ppi")
def cuStreamWaitEvent(stream, event, flags):
    check_stream(stream)
    log.append(("waits", stream, handles[event][1]))


@entry("p")
def cuEventSynchronize(event):
    need(event in handles, INVALID_HANDLE)


@entry("p")
def cuEventDestroy(event):
    del handles[event]


def digest(*fields):
    return zlib.crc32(json.dumps(fields).encode())


def encode(out, kind, rank, address, shape, pitches, box, interleave, swizzle, promotion, fill):
    need(address and address % 16 == 0 and pitches and promotion <= 3 and interleave == fill == 0)
    shape, pitches = get(shape, c_uint64, rank), get(pitches, c_uint64, rank - 1)
    need(all(0 < size <= 2**32 for size in shape) and all(pitch % 16 == 0 and pitch < 2**40 for pitch in pitches))
    words = [address ^ scramble, 1 << 21, *[0] * 13, digest(kind, shape, pitches, box, swizzle)]
    (c_uint64 * 16).from_address(out)[:] = words


@entry("piipppppiiii")
def cuTensorMapEncodeTiled(out, kind, rank, address, shape, pitches, box, steps, *rest):
    need(1 <= rank <= 5 and get(steps, c_uint, rank) == [1] * rank)
    box = get(box, c_uint, rank)
    need(all(0 < size <= 256 for size in box))
    encode(out, kind, rank, address, shape, pitches, box, *rest)


@entry("piipppppiipiiii")
def cuTensorMapEncodeIm2col(out, kind, rank, address, shape, pitches, lower, upper, channels, pixels, steps, *rest):
    need(3 <= rank <= 5 and 0 < channels <= 256 and 0 < pixels <= 1024)
    lower, upper, steps = get(lower, c_int, rank - 2), get(upper, c_int, rank - 2), get(steps, c_uint, rank)
    limit = 2 ** ({3: 16, 4: 8, 5: 5}[rank] - 1)
    need(all(-limit <= corner < limit for corner in (*lower, *upper)) and all(1 <= step <= 8 for step in steps))
    encode(out, kind, rank, address, shape, pitches, [channels, pixels, lower, upper, steps], *rest)


@entry("pppp")
def cuLaunchKernelEx(config, function, table, extra):
    from cuda.bindings import driver

    from emit import ir
    from emit.arrays import memory
    from emit.arrays.view import View, reach
    from emit.sim import simulate
    from pycute.integers.expr import Var, evaluate

    # The bindings' own idea of the structure checks the one that the runtime fills in.
    config, function, kernel = driver.CUlaunchConfig(config), handles.get(function), launches_by_table[table]
    program, stream = kernel.program, int(config.hStream)
    need(function and function["device"] == current() and function["name"] == program.name, INVALID_HANDLE)
    check_stream(stream)
    need(not extra and program.shared_bytes <= config.sharedMemBytes <= function["shared"])
    need(program.spread or program.shared_bytes == config.sharedMemBytes)
    need((config.blockDimX, config.blockDimY, config.blockDimZ) == program.block)
    first = get(config.getPtr() + 40, c_uint64, 1)[0]  # The bindings list only the attributes that they set.
    attributes = [driver.CUlaunchAttribute(first + 72 * i) for i in range(config.numAttrs)]
    attributes = [(int(a.id), a.value.programmaticStreamSerializationAllowed) for a in attributes]
    need(attributes in ([], [(6, 1)]))

    values, addresses = dict(kernel.integers), {}
    for parameter, place in zip(program.parameters, get(table, c_uint64, len(program.parameters)), strict=True):
        if isinstance(parameter, Var):
            values[parameter] = get(place, c_int if ir.fits_int32(parameter) else ctypes.c_int64, 1)[0]
        elif isinstance(parameter, ir.TensorMap):
            (buffer, offset), words = parameter.start, get(place, c_uint64, 16)
            size = parameter.start.dtype.itemsize
            kinds = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
            kind = 11 if parameter.tf32 else kinds.get(parameter.start.dtype.name, size // 2)
            shape = [evaluate(x, kernel.integers) for x in parameter.shape]
            pitches = [evaluate(x, kernel.integers) * size for x in parameter.strides[1:]]
            box = list(parameter.box)
            if windows := parameter.im2col:
                box += windows.lower, windows.upper, (1, *windows.steps, 1)
            need(
                place % 64 == 0
                and words[15] == digest(kind, shape, pitches, box, (0, 32, 64, 128).index(parameter.swizzle))
            )
            log.append(("bit 85", words[1] >> 21))
            addresses[buffer] = (words[0] ^ scramble) - evaluate(offset, kernel.integers) * size
        elif parameter.space == "global":
            addresses[parameter] = get(place, c_uint64, 1)[0]
        else:
            values[parameter] = np.frombuffer(ctypes.string_at(place, 8), parameter.dtype)[0]
    for buffer, view in kernel.values.items():
        if isinstance(view, View):
            values[buffer] = np.empty(0, np.uint8), 0
            if buffer in addresses and view.size:
                start, size = memory.span(addresses[buffer], view)
                lo = addresses[buffer] + reach(view.shape, view.strides)[0] * view.itemsize
                need(owner(lo, start + size - lo) == current(), 700)
                values[buffer] = memory.alias(start, np.dtype(np.uint8), [size], [1]), addresses[buffer] - start
    grid, card = (config.gridDimX, config.gridDimY, config.gridDimZ), DEVICES[current()]
    need(np.prod(program.cluster) <= max(card.sms, 8 * (card.sms == SMS)), INVALID_CLUSTER_SIZE)

    def work():
        global clock
        log.append(("launched", program.name, current(), stream, bool(attributes)))
        simulate(program, grid, values, sms=card.sms)
        clock += microseconds(program, grid) / 1000

    queue(stream, work)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def lookup(name):
    return ctypes.cast(entries.get(name.decode()), ctypes.c_void_p).value


def pytest_configure():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/libcuda.so.1", "-xc", "-"]
        subprocess.run(command, input=SHIM.encode(), check=True)
        library = ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(library, "lookup").value = ctypes.cast(lookup, ctypes.c_void_p).value

    # A cubin cannot be simulated, so note which program each parameter table was made for.
    from emit.runtime.parameters import Frame

    def add(frame, plan, kernel, original=Frame._add):
        original(frame, plan, kernel)
        launches_by_table[ctypes.addressof(frame._calls[-1][2]._obj)] = kernel

    Frame._add = add
