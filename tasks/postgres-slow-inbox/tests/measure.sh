# Prints the rows of each query that is given, and whether it keeps within the budget.
{
    cat /tests/prepare.sql
    for query; do
        echo "EXECUTE $query; EXPLAIN (ANALYZE, BUFFERS, TIMING OFF, FORMAT YAML) EXECUTE $query;"
    done
} | psql -XAtq -U web mail | awk '
    /^[0-9]+$/ { printf "%s ", $0 }
    /^- Plan:/ { is_top = 1 }
    is_top && /Shared Hit Blocks/ { pages = $NF }
    is_top && /Shared Read Blocks/ {
        pages += $NF
        print "in", (pages <= 60 ? "at most 60" : pages), "pages"
        is_top = 0
    }
'
