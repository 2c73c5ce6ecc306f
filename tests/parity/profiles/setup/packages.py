"""Tiny packages, installed in a folder or packed as wheels."""

import zipfile

from param_decomp.parity.profiles.setup.mirror import OWN_PYTHON

PURE = "py3-none-any"
OWN_TAG = f"cp3{OWN_PYTHON[1]}-cp3{OWN_PYTHON[1]}"


def quiet(step):
    pass


def contents(name, version="1.0", files=None, tag=PURE, direct=False, requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        **(files or {f"{name}.py": f"VERSION = {version!r}"}),
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {line}" for line in requires), ""]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    if direct:
        files[f"{info}/direct_url.json"] = f'{{"url": "file:///source/{name}", "dir_info": {{}}}}'
    record = f"{info}/RECORD"
    return files | {record: "".join(f"{path},{hash(files.get(path))},\n" for path in [*files, record])}


def install(site, name, version="1.0", **details):
    for path, text in contents(name, version, **details).items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


def publish(index, name, version="1.0", tag=PURE, **details):
    with zipfile.ZipFile(index / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, text in contents(name, version, tag=tag, **details).items():
            wheel.writestr(path, text)
