"""Reports a query's tree, or the position of its error."""

from query import QueryError, parse


def outcome(text):
    try:
        return parse(text)
    except QueryError as error:
        return {"position": error.position}
