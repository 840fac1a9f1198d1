"""Figures as people read them."""


def size_text(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{count} B"


def split_text(splits: dict[str, int]) -> str:
    return " ".join(f"{loop}={count}" for loop, count in splits.items() if count > 1)
