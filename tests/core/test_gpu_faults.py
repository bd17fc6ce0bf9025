"""Whole messages of the GPU libraries, as exceptions and as the last words of a rank that aborts."""

import pytest

from hpcrl.core.failures import cause_of, gpu_fault
from hpcrl.store.logs import last_lines

LATE = (
    "{0} kernel errors might be asynchronously reported at some other API call, so the stacktrace below "
    "might be incorrect.\nFor debugging consider passing {1}\n"
)
CUDA_LATE, HIP_LATE = (
    LATE.format("CUDA", "CUDA_LAUNCH_BLOCKING=1"),
    LATE.format("HIP", "AMD_SERIALIZE_KERNEL=3"),
)
DSA = "Compile with `TORCH_USE_{}_DSA` to enable device-side assertions.\n"
SEARCH = (
    "Search for `{name}' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html for "
    "more information.\n"
)
OF_TORCH = {
    "2.6": "CUDA error: {text}\n" + CUDA_LATE + DSA.format("CUDA"),
    "2.11": "CUDA error: {text}\n" + SEARCH + CUDA_LATE + DSA.format("CUDA"),
    "2.13": "CUDA error: {text}\n" + SEARCH + CUDA_LATE,
    "ROCm": "HIP error: {text}\n" + HIP_LATE + DSA.format("HIP"),
}
ERRORS = [
    ("cudaErrorECCUncorrectable", "uncorrectable ECC error encountered", "gpu"),
    ("cudaErrorLaunchFailure", "unspecified launch failure", "gpu"),
    ("cudaErrorDevicesUnavailable", "CUDA-capable device(s) is/are busy or unavailable", "gpu"),
    ("cudaErrorAssert", "device-side assert triggered", "code"),
    ("cudaErrorMemoryAllocation", "out of memory", "code"),
    ("cudaErrorNoKernelImageForDevice", "no kernel image is available for execution on the device", "code"),
    ("cudaErrorInvalidDeviceFunction", "invalid device function", "code"),
    ("cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing", "code"),
]
NCCL = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:77, {}, NCCL version 2.27.5\n{}"
UNHANDLED = NCCL.format(
    "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure ",
)
WARP = "Warp CUDA error {} (in function wp_memcpy_d2h, /builds/omniverse/warp/warp/native/warp.cu:812)"
XLA = "INTERNAL: Failed to launch CUDA kernel: fusion_3 with block dimensions: 128x1x1: {}"
OTHERS = [
    (UNHANDLED + "214 'uncorrectable ECC error encountered'", "gpu"),
    (UNHANDLED + "2 'out of memory'", "code"),
    (
        NCCL.format(
            "invalid usage (run with NCCL_DEBUG=WARN for details)",
            "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
            "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
        ),
        "code",
    ),
    ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm( handle, opa, opb, m)`", "gpu"),
    ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "code"),
    ("miopenStatusUnknownError", "gpu"),
    ("HIP out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 63.98 GiB", "code"),
    ("Triton Error [CUDA]: unspecified launch failure", "gpu"),
    ("Warp copy error: " + WARP.format("719: unspecified launch failure"), "gpu"),
    ("Warp copy error: " + WARP.format("2: out of memory"), "code"),
    (XLA.format("CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered"), "gpu"),
    (XLA.format("CUDA_ERROR_OUT_OF_MEMORY: out of memory"), "code"),
    ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4294967296 bytes.", "code"),
]
MESSAGES = OTHERS + [
    (form.format(name=name, text=text), cause) for form in OF_TORCH.values() for name, text, cause in ERRORS
]
FRAMES = "".join(f"frame #{n}: <unknown function> + 0x94ac3 (0x7f22 in libc10_cuda.so)\n" for n in range(12))
# What a process prints that has looked for a GPU, and goes on.
LOOKING = (
    "Warp CUDA error: Failed to get driver entry point 'cuDeviceGetUuid' (CUDA error 1)\n"
    "Warp CUDA error 36: API call is not supported in the installed CUDA driver (in function cuda_init, "
    "/builds/omniverse/warp/warp/native/warp.cu:277)\n"
    "RuntimeError: jaxlib/cuda/versions_helpers.cc:113: operation cuInit(0) failed: CUDA_ERROR_NO_DEVICE\n"
)


def scanned(folder, text):
    (log := folder / "learner-0.log").write_text(text)
    return gpu_fault(last_lines(log, 60))


def test_a_whole_message_has_one_cause_as_an_exception_and_in_a_log(tmp_path):
    for message, cause in MESSAGES:
        assert cause_of(RuntimeError(message)) == cause, message
        abort = (
            f"{LOOKING}terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "
            f"[PG ID 0 Rank 1] Process group watchdog thread terminated with exception: {message}\n{FRAMES}"
        )
        line = scanned(tmp_path, abort)
        assert (line is not None) == (cause == "gpu"), message
        assert line is None or line.endswith(message.partition("\n")[0])


@pytest.mark.parametrize(
    ("text", "is_fault"),
    [
        (LOOKING, False),
        ("HW Exception by GPU node-4 (Agent handle: 0x5614) reason :GPU Hang", True),
        (
            "Indexing.cu:1553: indexSelectLargeIndex: block: [8,0,0], thread: [31,0,0] Assertion `srcIndex < "
            "srcSelectDimSize` failed.\nRuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED",
            False,
        ),
        (NCCL.format("remote process exited or there was a network error", "ncclRemoteError: A call"), False),
    ],
    ids=["no GPU", "AMD's runtime aborts", "a bad index comes first", "a lost peer"],
)
def test_what_only_a_log_shows(tmp_path, text, is_fault):
    assert bool(scanned(tmp_path, text)) == is_fault
