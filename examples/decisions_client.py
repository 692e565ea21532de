"""A StartLux decision client: three kinds of question about one state. Needs `typesafe-sdk`.

API_BASE=http://127.0.0.1:8000 python examples/decisions_client.py
"""

import os

from typesafe_sdk import TypeSafeClient

root = os.environ.get("API_BASE", "http://127.0.0.1:8000").removesuffix("/v1")
with TypeSafeClient(base_url=root, api_key=os.environ.get("API_KEY", "none")) as client:
    answers = client.system_one(
        model=os.environ.get("MODEL", "base"),
        state={"ticket": "I was charged twice, and I need the money back today."},
        questions={
            "team": {"type": "choice", "instructions": "Who handles it?", "criteria": {"billing": None, "sales": None}},
            "refund": {"type": "noul", "instructions": "Is a refund asked for?"},
            "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "medium", "high"]},
        },
    ).answers
print(f"team: {answers['team'].choice} (confidence {answers['team'].confidence:.2f})")
print(f"refund: {answers['refund'].noul:.2f}")
print(f"urgency: {answers['urgency'].score:.2f} of 2")
