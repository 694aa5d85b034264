"""The addresses of AWS's rule containers, for a request to SageMaker. A local job uses none."""

from __future__ import annotations

from smdebug_lite.core.values import closest
from smdebug_lite.exceptions import SMDebugValueError

framework_name = "debugger"  # The key of these images in the SDK's own table.

DETAILED = "DetailedProfilerProcessingJobConfig"

# AWS's account in each region.
_RULE_ACCOUNTS = {
    "af-south-1": 314341159256,
    "ap-east-1": 199566480951,
    "ap-northeast-1": 430734990657,
    "ap-northeast-2": 578805364391,
    "ap-northeast-3": 479947661362,
    "ap-south-1": 904829902805,
    "ap-southeast-1": 972752614525,
    "ap-southeast-2": 184798709955,
    "ca-central-1": 519511493484,
    "cn-north-1": 618459771430,
    "cn-northwest-1": 658757709296,
    "eu-central-1": 482524230118,
    "eu-north-1": 314864569078,
    "eu-south-1": 563282790590,
    "eu-west-1": 929884845733,
    "eu-west-2": 250201462417,
    "eu-west-3": 447278800020,
    "me-south-1": 986000313247,
    "sa-east-1": 818342061345,
    "us-east-1": 503895931360,
    "us-east-2": 915447279597,
    "us-gov-west-1": 515509971035,
    "us-west-1": 685455198987,
    "us-west-2": 895741380848,
}
_DETAILED_ACCOUNTS = {
    region: _RULE_ACCOUNTS[region]
    for region in ("eu-central-1", "eu-west-1", "us-east-1", "us-east-2", "us-west-2")
} | {"il-central-1": 216881608335}


def get_rule_container_image_uri(name: str | None = None, region: str | None = None) -> str:
    """The image for a rule of this name. A lone argument is the region, as in the older SDK."""
    if region is None:
        name, region = None, name
    image, accounts = "sagemaker-debugger-rules", _RULE_ACCOUNTS
    if name and name.startswith(DETAILED):
        image, accounts = "detailed-profiler-processing", _DETAILED_ACCOUNTS
    if region is None or region not in accounts:
        hint = closest(str(region), accounts) or f" Choose from {', '.join(accounts)}."
        raise SMDebugValueError(f"AWS has no {image} image in the region {region!r:.80}.{hint}")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{accounts[region]}.dkr.ecr.{region}.{domain}/{image}:latest"
