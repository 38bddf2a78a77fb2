"""The soak's shared object."""


class Negator:
    def negate(self, rows):
        return -rows

    def count_from(self, start):
        yield from range(start, start + 9)

    def refuse(self, number):
        raise KeyError(number)
