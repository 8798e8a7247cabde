import csv
import sys


def print_list(board):
    for chore in board.chores.values():
        waits = ", ".join(map(str, board.waits_for(chore)))
        note = f" (waits for {waits})" if waits else ""
        print(f"{chore.id} [{'x' if chore.done else ' '}] {chore.title}{note}")


def print_plan(board):
    for chore in board.plan():
        print(chore.title)


def print_csv(board):
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["id", "title", "priority", "done", "after"])
    for chore in board.chores.values():
        after = " ".join(map(str, sorted(chore.after)))
        table.writerow([chore.id, chore.title, chore.priority, int(chore.done), after])
