"""Weight formats that between them have every feature, most named after a real scheme."""

from dataclasses import replace

from ferrule.backends.sdk import WeightFormat

_K_TYPE = {"scale_type": "int8", "super_type": "float16", "super_size": 256}
_AWQ = WeightFormat(values="int4", group_size=128, scale_type="float16", offsets="zeros")

FORMATS = {
    "int4": replace(_AWQ, group_size=32, scale_type="bfloat16"),
    "act-order": replace(_AWQ, permuted=True),
    "q4_k": WeightFormat(values="int4", group_size=32, offsets="mins", **_K_TYPE),
    "q5_1": WeightFormat(values="int5", group_size=32, scale_type="float16", offsets="mins"),
    "q6_k": WeightFormat(values="int6", group_size=16, **_K_TYPE),
    "int8": WeightFormat(values="int8", group_size=32, scale_type="bfloat16"),
    "int8 by channel": WeightFormat(values="int8", offsets="zeros"),
    "mxfp4": WeightFormat(values="fp4", group_size=32, scale_type="bfloat16"),
    "nvfp4": WeightFormat(values="fp4", group_size=16, scale_type="bfloat16", super_type="float32"),
    "fp8": WeightFormat(values="fp8", fp8_inputs=True),
    "fp8 blocks": WeightFormat(values="fp8", group_size=128, fp8_inputs=True),
    "groups of 24": WeightFormat(values="int5", group_size=24),
    "groups of 20": WeightFormat(values="int4", group_size=20),
}
