# The op library, as CMake builds it, but with the core inside. cmake/ gives the reasons for the flags.
load("@tensorflow//:info.bzl", "VERSION")

COPTS = [
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
]

INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mf16c", "-mfma"],
    "avx512": ["-mf16c", "-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"],
}

config_setting(
    name = "x86_64",
    values = {"cpu": "k8"},
)

config_setting(
    name = "without_cuda",
    define_values = {"cuda": "off"},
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
    cc_library(
        name = "product_" + name,
        srcs = ["cc/muon/product.cc"],
        copts = COPTS + flags + ["-O3"],
        local_defines = ["TF_OPTIM_TARGET=" + name, "Eigen=Eigen_" + name],
        tags = ["manual"],
        deps = [":headers", "@tensorflow//:framework"],
    )
    for name, flags in INSTRUCTION_SETS.items()
]

cc_library(
    name = "muon",
    srcs = ["cc/muon/newton_schulz.cc"],
    copts = COPTS + ["-O3"],
    deps = [":core"] + select({
        ":x86_64": ["product_" + name for name in INSTRUCTION_SETS],
        "//conditions:default": [":product_baseline"],
    }),
)

genrule(
    name = "embed",
    srcs = glob(["build_support/embed.sh", "cc/core/**/*.h", "cc/cuda/kernels/*.h"]),
    outs = ["embedded_sources.cc"],
    cmd = "sh $(location build_support/embed.sh) $@",
)

cc_library(
    name = "cuda",
    srcs = glob(["cc/cuda/*.cc"]) + [":embedded_sources.cc"],
    copts = COPTS,
    defines = ["TF_OPTIM_CUDA"],
    linkopts = ["-ldl"],
    deps = [":core"],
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
    srcs = glob(["cc/api/*.cc", "cc/ops/*.cc"]),
    local_defines = ["TF_OPTIM_TENSORFLOW_MINOR=" + VERSION.split(".")[1]],
    copts = COPTS + ["-Wno-deprecated-declarations", "-Wno-sign-compare"],
    linkopts = ["-Wl,--exclude-libs,ALL"],
    linkshared = True,
    deps = [":core", ":muon"] + select({":without_cuda": [], "//conditions:default": [":cuda"]}) +
           ["@tensorflow//:framework"],
)

genrule(
    name = "build_info",
    outs = ["build_info.json"],
    cmd = select({
        setting: "echo '%s' > $@" % json.encode({"shims": {VERSION: "libtf_optim_ops.so"}, "cuda": cuda})
        for setting, cuda in [(":without_cuda", False), ("//conditions:default", True)]
    }),
)

# Both files belong in tf_optim/_backends/native/.
filegroup(
    name = "ops",
    srcs = [":build_info.json", ":libtf_optim_ops.so"],
    visibility = ["//visibility:public"],
)
