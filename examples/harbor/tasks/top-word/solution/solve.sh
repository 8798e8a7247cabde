#!/bin/bash
tr -cs '[:alpha:]' '\n' <notes.txt | tr '[:upper:]' '[:lower:]' | sort | uniq -c | sort -rn |
  awk 'NR == 1 { print $2 }' | tee answer.txt
