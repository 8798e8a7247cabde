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
        if self.waits_for(self.get(id)):
            raise Refused(f"chore {id} is still waiting")
        self.get(id).done = True

    def waits_for(self, chore):
        return sorted(id for id in chore.after if not self.chores[id].done)

    def put_after(self, id, other):
        earlier, unseen = set(), {other}
        while unseen:
            earlier |= unseen
            unseen = {before for each in unseen for before in self.get(each).after} - earlier
        if id in earlier:
            raise Refused("that would make a cycle")
        self.get(id).after.add(other)

    def plan(self):
        left = {id: chore for id, chore in self.chores.items() if not chore.done}
        while left:
            ready = [chore for chore in left.values() if chore.after.isdisjoint(left)]
            yield left.pop(min(ready, key=lambda chore: (-chore.priority, chore.id)).id)

    def remove(self, id):
        removed = self.chores.pop(self.get(id).id)
        for chore in self.chores.values():
            if id in chore.after:
                chore.after = chore.after - {id} | removed.after

    def merge(self, other):
        """Copies in another board's chores, under new ids."""
        copies = {id: self.add(chore.title, chore.priority) for id, chore in other.chores.items()}
        for id, chore in other.chores.items():
            copies[id].done = chore.done
            copies[id].after = {copies[before].id for before in chore.after}
