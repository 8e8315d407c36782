from setuptools import Extension, setup

setup(name="gated", py_modules=["words"], ext_modules=[Extension("checksum", ["checksum.c"])])
