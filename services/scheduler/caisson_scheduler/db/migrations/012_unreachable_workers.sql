-- It sends heartbeats, but did not answer the last survey.
ALTER TABLE workers ADD unreachable boolean NOT NULL DEFAULT false;
