"""Devices as data: a project's own rows, and the row for a real device."""

import dataclasses

import pytest

from param_decomp.parity.accelerators import (
    BlockSum,
    accelerators,
    distinct_accelerators,
    recognise_device,
    simulated_device,
)
from param_decomp.parity.errors import UnusableError
from param_decomp.parity.settings import settings


def project(folder, text):
    (folder / "pyproject.toml").write_text(f"[tool.parity.devices]\n{text}")
    return settings(folder)


def test_a_device_keeps_what_it_does_not_change_of_the_one_it_is_like(tmp_path):
    row = "mine = { like = 'h100', kinds = ['L40S'], ulps.tanh = 50, blocks.tf32 = { terms = 2, bits = 23 } }"
    rows = accelerators(project(tmp_path, row))
    mine, h100 = rows["mine"], rows["h100"]
    assert dict(mine.blocks) == dict(h100.blocks) | {"tf32": BlockSum(2, 23)}
    assert (mine.default, dict(mine.ulps)) == (h100.default, dict(h100.ulps) | {"tanh": 50})
    assert {mine: "hashable"}[recognise_device("gpu", "NVIDIA L40S", settings(tmp_path))]


@pytest.mark.parametrize(
    "row, message",
    [
        ("h100 = {}", "cannot name a device"),
        ("a = { like = 'h10' }", "Did you mean 'h100'"),
        ("a = { default = 'tf32' }", "default must be one of F32_F32_F32"),
        ("a = { ulps.tanhh = 3 }", "ulps must be a table of numbers"),
        ("a = { ulps.tanh = nan }", "ulps must be a table of numbers"),
        ("a = { blocks.tf32 = { terms = 0, bits = 24 } }", "terms = 1 to 64"),
        ("a = { block = {} }", "Did you mean 'blocks'"),
    ],
)
def test_a_bad_row_is_refused(tmp_path, row, message):
    with pytest.raises(UnusableError, match=message):
        accelerators(project(tmp_path, row))


def test_an_unknown_device_is_refused():
    with pytest.raises(UnusableError, match="Did you mean 'tpu-v5e'"):
        simulated_device("tpuv5e", settings())


@pytest.mark.parametrize(
    "platform, kind, name",
    [
        ("gpu", "NVIDIA H100 80GB HBM3", "h100"),
        ("gpu", "NVIDIA A100-SXM4-40GB", "a100"),
        ("gpu", "Tesla T4", "t4"),
        ("gpu", "Tesla V100S-PCIE-32GB", "v100"),
        ("gpu", "NVIDIA GH200 480GB", "h200"),
        ("gpu", "NVIDIA B200", "b200"),
        ("tpu", "TPU v5 lite", "tpu-v5e"),
        ("tpu", "TPU v5", "tpu-v5p"),
        ("tpu", "TPU v6 lite", "tpu-v6e"),
        ("tpu", "TPU7x", "tpu-7x"),
    ],
)
def test_a_real_device_is_known_by_its_kind(platform, kind, name):
    device = recognise_device(platform, kind, settings())
    assert device.name == name and not device.is_simulated and not device.taken_for


@pytest.mark.parametrize(
    "platform, like, kinds",
    [
        (
            "gpu",
            "t4",
            "Tesla P100-PCIE-16GB, Tesla K80, Tesla M60, NVIDIA GeForce GTX 1080 Ti, NVIDIA TITAN RTX, "
            "NVIDIA GeForce RTX 2080 SUPER, Quadro RTX 8000, NVIDIA T1000, AMD Instinct MI250X",
        ),
        (
            "gpu",
            "a100",
            "NVIDIA RTX A1000, NVIDIA L4, NVIDIA A10G, NVIDIA GeForce RTX 3060, "
            "NVIDIA RTX 2000 Ada Generation, NVIDIA RTX PRO 6000 Blackwell, NVIDIA GB10, AMD Instinct MI300X",
        ),
        ("tpu", "tpu-v5e", "TPU8i"),
    ],
    ids=["without TF32", "with TF32", "TPU"],
)
def test_an_unknown_device_is_taken_for_a_known_one_of_its_age(platform, like, kinds):
    for kind in kinds.split(", "):
        device = recognise_device(platform, kind, settings())
        assert (device.name, device.taken_for) == (kind, like)
        assert device.default == accelerators(settings())[like].default


def test_the_distinct_devices_have_every_arithmetic_once():
    def arithmetics(rows):
        return [dataclasses.replace(x, name="", description="", kinds=()) for x in rows(settings()).values()]

    distinct = arithmetics(distinct_accelerators)
    assert len(set(distinct)) == len(distinct) and set(distinct) == set(arithmetics(accelerators))
