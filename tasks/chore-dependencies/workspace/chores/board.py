from chores.model import Chore, Refused


class Board:
    def __init__(self, chores=(), last_id=0):
        self.chores = {chore.id: chore for chore in chores}
        self.last_id = last_id

    def get(self, id):
        if id not in self.chores:
            raise Refused(f"there is no chore {id}")
        return self.chores[id]

    def add(self, title, priority=0):
        self.last_id += 1
        self.chores[self.last_id] = Chore(self.last_id, title, priority)
        return self.chores[self.last_id]

    def finish(self, id):
        self.get(id).done = True

    def remove(self, id):
        del self.chores[self.get(id).id]

    def merge(self, other):
        """Copies in another board's chores, under new ids."""
        for chore in other.chores.values():
            self.add(chore.title, chore.priority).done = chore.done
