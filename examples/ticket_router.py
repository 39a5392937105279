"""Routes support messages to teams, adds a team from its description, and saves the router.

In the checkout, run `pip install ".[hub]"` and `python -m examples.ticket_router`. It downloads the
text encoder, 90 MB. Pass a CSV file with `text` and `label` columns to learn from your own tickets.
"""

import argparse
import re
from pathlib import Path

import pandas as pd

import keras_corel as kc

TICKETS = {
    "lost_card": """I lost my card. Someone stole my wallet on the bus. My card is missing.
        I left my card in a taxi. Please block my card, it was taken. A thief has my purse.
        I cannot find my debit card anywhere. My bag was snatched with the card inside.""",
    "card_delivery": """When will my card arrive? The new card is not here yet. Can I track my card?
        It has been two weeks and nothing came in the post. How long does delivery take?
        Was my card posted? I am still waiting for the replacement. Which courier do you use?""",
    "fees": """Why was I charged a fee? What does a transfer cost? Is the account free?
        There is an extra charge on my statement. Do you take a commission abroad?
        How much do I pay to withdraw cash? Please refund this fee. What are your monthly rates?""",
}
MESSAGES = [
    "I think someone stole my bank card",
    "has the card been sent yet?",
    "I forgot the password and cannot log in",
    "why do cats purr",
]


def make_synthetic_tickets() -> pd.DataFrame:
    rows = [(x, team) for team, xs in TICKETS.items() for x in re.findall(r"\w.*?[.?]", xs)]
    return pd.DataFrame(rows, columns=["text", "label"])


def print_predictions(router: kc.CorelTextClassifier) -> None:
    result = router.answer(MESSAGES)
    for index, message in enumerate(MESSAGES):
        known = result.known is None or result.known[index]
        print(f"  {message} -> {result.label[index] if known else 'none of these'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tickets", type=Path, nargs="?")
    parser.add_argument("--out", type=Path, default=Path("output"))
    args = parser.parse_args()
    tickets = make_synthetic_tickets() if args.tickets is None else pd.read_csv(args.tickets)

    router = kc.CorelTextClassifier(random_state=0).fit(tickets["text"], tickets["label"])
    print_predictions(router)

    router.add_classes(descriptions={"logging_in": "I cannot log in, or forgot my password"})
    args.out.mkdir(parents=True, exist_ok=True)
    router.save(args.out / "router.keras")
    print("With one more team, from the saved file:")
    print_predictions(kc.load(args.out / "router.keras"))


if __name__ == "__main__":
    main()
