# The op library, as CMake builds it. cmake/ gives the reasons for the flags.
load("@tensorflow//:info.bzl", "HAS_XLA", "VERSION")

COPTS = [
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
]

INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"],
}

CUDA_SOURCES = glob(["cc/cuda/*.cu"])

NVCC_FLAGS = "-std=c++17 -O3 -DNDEBUG -I. -fmad=false -ftz=true -Xcompiler=-fPIC,-fvisibility=hidden"

config_setting(
    name = "x86_64",
    values = {"cpu": "k8"},
)

config_setting(
    name = "with_cuda",
    define_values = {"cuda": "on"},
)

cc_library(
    name = "headers",
    textual_hdrs = glob(["cc/**/*.h"]),
)

[
    cc_library(
        name = name,
        srcs = ["cc/cpu/kernels.cc"],
        copts = COPTS + flags + ["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"],
        local_defines = ["TF_OPTIM_TARGET=" + name],
        tags = ["manual"],
        deps = [":headers"],
    )
    for name, flags in INSTRUCTION_SETS.items()
]

[
    genrule(
        name = "nvcc_" + source,
        srcs = [source] + glob(["cc/**/*.h"]),
        outs = [source + ".pic.o"],
        cmd = "nvcc %s $(CUDA_CODE) -c $(location %s) -o $@" % (NVCC_FLAGS, source),
        tags = ["manual"],
    )
    for source in CUDA_SOURCES
]

genrule(
    name = "cudart",
    outs = ["libcudart_static.a"],
    cmd = """
        folders=$$(nvcc --dryrun any.cu 2>&1 | grep ' LIBRARIES=' | grep -o '/[^" ]*')
        for folder in $$folders; do [ -f $$folder/libcudart_static.a ] && break; done
        cp $$folder/libcudart_static.a $@
    """,
    tags = ["manual"],
)

cc_library(
    name = "cuda",
    srcs = [source + ".pic.o" for source in CUDA_SOURCES],
    defines = ["TF_OPTIM_CUDA"],
    linkopts = ["-ldl", "-lrt"],
    tags = ["manual"],
    deps = [":runtime"],
)

cc_library(
    name = "runtime",
    srcs = [":libcudart_static.a"],
    tags = ["manual"],
)

cc_library(
    name = "core",
    srcs = glob(
        ["cc/host/*.cc", "cc/cpu/*.cc"],
        exclude = ["cc/cpu/kernels.cc"],
    ),
    copts = COPTS + ["-O3"],
    linkopts = ["-pthread"],
    deps = [":headers"] + select({
        ":x86_64": INSTRUCTION_SETS.keys(),
        "//conditions:default": [":baseline"],
    }),
)

cc_binary(
    name = "libtf_optim_ops.so",
    srcs = glob(["cc/ops/*.cc"] + (["cc/ops/xla/*.cc"] if HAS_XLA else [])),
    copts = COPTS + ["-Wno-deprecated-declarations", "-Wno-sign-compare"],
    linkopts = ["-Wl,--exclude-libs,ALL"],
    linkshared = True,
    # The static CUDA runtime must come before TensorFlow, which has a copy of its own.
    deps = [":core"] + select({":with_cuda": [":cuda"], "//conditions:default": []}) +
           ["@tensorflow//:xla" if HAS_XLA else "@tensorflow//:framework"],
)

genrule(
    name = "build_info",
    outs = ["build_info.json"],
    cmd = select({
        setting: "echo '%s' > $@" % json.encode({"tensorflow": VERSION, "cuda": cuda, "xla": HAS_XLA})
        for setting, cuda in [(":with_cuda", True), ("//conditions:default", False)]
    }),
)

# Both files belong in tf_optim/_backends/native/.
filegroup(
    name = "ops",
    srcs = [":build_info.json", ":libtf_optim_ops.so"],
    visibility = ["//visibility:public"],
)
