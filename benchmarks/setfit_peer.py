"""SetFit on five labels a class. It needs `pip install setfit`, and 20 minutes or more a set."""

import time

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

from benchmarks.common import Results, parser
from benchmarks.data import CACHE
from benchmarks.raw_data import INTENTS, intents

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    args = parser(__doc__, INTENTS, seeds=1).parse_args()
    results = Results(args.out, "setfit", args.sets)
    for name in args.sets:
        data = intents(name, args.data_dir)
        test = data["val" if args.validation else "test"]
        for seed in range(args.seeds):
            start = time.perf_counter()
            model = SetFitModel.from_pretrained(ENCODER)
            settings = TrainingArguments(
                str(CACHE / "setfit"), num_iterations=20, seed=seed, save_strategy="no"
            )
            Trainer(model, settings, train_dataset=Dataset.from_pandas(data["five"])).train()
            seconds = time.perf_counter() - start
            accuracy = (test.label == model.predict(list(test.text))).mean()
            results.add(data=name, method="SetFit", seed=seed, accuracy=accuracy, seconds=seconds)


if __name__ == "__main__":
    main()
