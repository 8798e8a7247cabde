. ./results.sh

write_results
