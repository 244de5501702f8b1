# A web page that lists the orders in the database.
FROM postgres:17
COPY --from=busybox:musl /bin/busybox /opt/busybox
COPY --chmod=755 <<'END' /www/cgi-bin/index.cgi
#!/bin/sh
printf 'Content-Type: text/plain\r\n\r\n'
psql -h db -U postgres -Atc "SELECT string_agg(item, ', ' ORDER BY id) FROM orders"
END
CMD ["/opt/busybox", "httpd", "-f", "-p", "8080", "-h", "/www"]
