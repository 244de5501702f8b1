-- Its last heartbeat named no problem.
ALTER TABLE workers ADD healthy boolean NOT NULL DEFAULT true;
