/^<<<<<<</d
/^=======/,/^>>>>>>>/d
s/\["db", "cache"\]/["db", "cache", "search"]/

/^\[services.search\]/,/^$/ {
    s/^port = .*/port = 8083/
    s/^needs = .*/needs = ["db"]/
    s/^timeout = .*/timeout_ms = 2500/
    s/^public = .*/public = false/
}

/^\[services.indexer\]/,$ {
    s/^port = .*/port = 9200/
    s/^needs = .*/needs = ["search", "db"]/
    s/^timeout = .*/timeout_ms = 60000/
    s/^public = .*/public = false/
}
