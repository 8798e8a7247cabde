import csv
import sys


def print_list(board):
    for chore in board.chores.values():
        print(f"{chore.id} [{'x' if chore.done else ' '}] {chore.title}")


def print_csv(board):
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["id", "title", "priority", "done"])
    for chore in board.chores.values():
        table.writerow([chore.id, chore.title, chore.priority, int(chore.done)])
