"""Presents the TensorFlow wheel of $TF_OPTIM_PYTHON as a repository."""

_BUILD = """
package(default_visibility = ["//visibility:public"])

cc_library(
    name = "framework",
    srcs = ["libtensorflow_framework.so.2"],
    hdrs = glob(["include/**"], exclude = ["include/**/* *"]),
    defines = ["NDEBUG", "_GLIBCXX_USE_CXX11_ABI=1", "EIGEN_MAX_ALIGN_BYTES=64"],
    includes = ["include"],
)
"""

def _installed_tensorflow(context):
    python = context.getenv("TF_OPTIM_PYTHON", "python3")
    result = context.execute([python, "-P", context.path(Label("//:build_support/probe.py"))])
    found = json.decode(result.stdout.splitlines()[-1]) if result.return_code == 0 else None
    if not found:
        fail("%s has no TensorFlow. Set TF_OPTIM_PYTHON to a Python that does. %s" %
             (python, result.stderr))
    wheel = context.path(found["folder"])
    context.watch(wheel.get_child("__init__.py"))  # an upgrade rewrites it
    for name in ["include", "libtensorflow_framework.so.2"]:
        context.symlink(wheel.get_child(name), name)
    context.file("info.bzl", "VERSION = %r\n" % found["version"])
    context.file("BUILD", _BUILD)

installed_tensorflow = repository_rule(implementation = _installed_tensorflow, local = True)
