#!/bin/bash
mkdir -p report
grep ',failed$' jobs.csv | cut -d, -f1 >report/unsorted.tmp
sort report/unsorted.tmp >report/failed.txt
