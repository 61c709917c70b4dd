"""Python that calls C++ that calls Python. Build integrator.cpp first, as its first lines say."""

import math

import integrator


class SquareWave:
    def __init__(self, harmonics: int) -> None:
        self.harmonics = harmonics

    def power(self, time: float) -> float:
        level = 0.0
        for harmonic in range(1, 2 * self.harmonics, 2):
            level += math.sin(harmonic * time) / harmonic
        return level * level

    def energy(self) -> float:
        return integrator.integrate(self.power, 0.1, 1.5)


def main() -> None:
    total = 0.0
    for harmonics in range(1, 90):
        total += SquareWave(harmonics).energy()
    print(f"energy: {total:.4f}")


if __name__ == "__main__":
    main()
