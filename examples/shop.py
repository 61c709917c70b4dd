"""A pure Python program to profile: it fills shopping carts and adds them up."""

from typing import Iterator, List, Tuple


def price_of(item: str) -> int:
    cents = 0
    for letter in item:
        cents = (cents * 31 + ord(letter)) % 9973
    return cents


class Cart:
    def __init__(self) -> None:
        self.lines: List[Tuple[str, int]] = []

    def add(self, item: str, count: int) -> None:
        self.lines.append((item, count))

    def prices(self) -> Iterator[int]:
        for item, count in self.lines:
            yield price_of(item) * count

    def total(self) -> int:
        return sum(self.prices())


def serve_customer(number: int) -> int:
    cart = Cart()
    for shelf in range(40):
        cart.add(f"item {number} from shelf {shelf}", 1 + shelf % 3)
    return cart.total()


def main() -> None:
    takings = 0
    for number in range(8000):
        takings += serve_customer(number)
    print(f"takings: {takings / 100:.2f}")


if __name__ == "__main__":
    main()
