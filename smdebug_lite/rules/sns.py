"""Email and text messages through Amazon SNS, with boto3's own region, keys and endpoint."""

from __future__ import annotations

import json
import os
import re
import threading
from typing import Any

from smdebug_lite.core import environment
from smdebug_lite.detectors.findings import Finding
from smdebug_lite.exceptions import SMDebugRuntimeError

TOPIC = "SMDebugRules"

_SUBJECT_CHARACTERS = 99
_MESSAGE_BYTES = 200_000  # SNS takes 256 KiB, attributes included.
_SMS_BYTES = 600  # Within the limit for one message in any alphabet.
# The default, "Promotional", is the cheaper kind that carriers may hold back or drop.
_URGENT_SMS = {"AWS.SNS.SMS.SMSType": {"DataType": "String", "StringValue": "Transactional"}}
_making_client = threading.Lock()  # boto3 loads its data files without one.


def send_email(address: str, finding: Finding, run: str) -> str:
    """Subscribe the address to the topic, and publish the finding for that address."""
    client = _client()
    topic = client.create_topic(Name=TOPIC)["TopicArn"]
    pages = client.get_paginator("list_subscriptions_by_topic").paginate(TopicArn=topic)
    listed = (s for page in pages for s in page["Subscriptions"] if s["Endpoint"] == address)
    # Where SNS has no ARN, it says "PendingConfirmation" or, after unsubscribing, "Deleted".
    states = [s["SubscriptionArn"] for s in listed if s["SubscriptionArn"] != "Deleted"]
    if not states:
        # The filter keeps one user's findings from the topic's other subscribers.
        policy = {"FilterPolicy": json.dumps({"recipient": [address]})}
        new = client.subscribe(
            TopicArn=topic, Protocol="email", Endpoint=address, Attributes=policy
        )
        states = [new["SubscriptionArn"]]
    text = f"{finding.headline()}\n\n{finding.message}\n{finding.advice}"
    client.publish(
        TopicArn=topic,
        Subject=re.sub(r"[^ -~]", "?", finding.headline())[:_SUBJECT_CHARACTERS],
        Message=f"{_cut(text, _MESSAGE_BYTES)}\n\nRun: {_cut(run, 4096)}\n",
        MessageAttributes={"recipient": {"DataType": "String", "StringValue": address}},
    )
    if not any(state.startswith("arn:") for state in states):
        raise SMDebugRuntimeError(
            f"{address} has not confirmed its subscription to the SNS topic {TOPIC}, so this "
            "finding does not reach it. Follow the link in the mail from AWS, and later ones will."
        )
    return f"Sent to {address}."


def send_sms(number: str, finding: Finding, run: str) -> str:
    """Publish the finding straight to a phone."""
    text = f"{os.path.basename(run)}: {finding.headline()}. {finding.message}"
    _client().publish(
        PhoneNumber=number, Message=_cut(text, _SMS_BYTES), MessageAttributes=_URGENT_SMS
    )
    return f"Sent to {number}."


def _cut(text: str, nbytes: int) -> str:
    """Valid UTF-8, which a path need not be, of at most this size."""
    return text.encode(errors="replace")[:nbytes].decode(errors="ignore")


def _client() -> Any:
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise SMDebugRuntimeError("Email and SMS need boto3: pip install boto3") from None
    config = Config(connect_timeout=5, read_timeout=10, retries={"total_max_attempts": 3})
    with _making_client:
        session = boto3.Session(region_name=os.environ.get(environment.AWS_REGION) or None)
        if not session.region_name:
            raise SMDebugRuntimeError(f"SNS needs a region. Set {environment.AWS_REGION}.")
        return session.client("sns", config=config)
