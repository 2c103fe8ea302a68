"""The issuer: it makes a platform's Secrets, the store's users, and each job's keys."""
