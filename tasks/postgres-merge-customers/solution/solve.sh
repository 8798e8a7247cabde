psql shop --single-transaction -v ON_ERROR_STOP=1 -f /solution/migrate.sql
