BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'pinfer-tune-613115ed920319b0');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MAXIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_system_attributes" VALUES(1,1,'pinfer-tune-spent 55d77ad4f0458aa2','0');
INSERT INTO "study_system_attributes" VALUES(2,1,'pinfer-tune-result','{"schema_version": 1, "model": "example", "label": null, "device": {"cpu": "AMD EPYC", "machine": "x86_64", "system": "Linux", "isa": "avx2", "cores": 2, "memory_bytes": 25273536512}, "backend": "example", "runtime": {"version": "69c73bc82437ec9d", "program": "/usr/bin/echo", "weights": null, "memory": "observed", "launch": {"command": ["/usr/bin/echo", "30", "0"], "environment": {"RATE": "30"}}}, "budget": {"memory_bytes": null, "max_kl": null, "context": 2048}, "params": {"rate": 30, "skip": 0, "batch": ""}, "measured": {"tokens_per_s": 30.000000000000004, "peak_rss_bytes": 0, "kl": null, "latency_p99_s": null, "time_to_first_token_s": null, "figures": {"loss": 0.0}}, "default": {"tokens_per_s": 10.000000000000002, "peak_rss_bytes": 0, "kl": null, "latency_p99_s": null, "time_to_first_token_s": null, "figures": {"loss": 0.0}, "params": {"rate": 10, "skip": 0, "batch": ""}}, "speedup": {"ratio": 2.9999999999999996, "low": 2.9999999999999996, "high": 2.9999999999999996, "pairs": 8}, "search": {"trials": 5, "failed_trials": 3, "elapsed_s": 19.9, "seed": 0, "unproven": null, "objective": "speed", "min_tokens_per_s": null, "over_min_speed": null, "confirmed": true, "interrupted": false, "study": "pinfer-tune-613115ed920319b0"}, "notes": ["Without --memory, memory was only observed.", "Not searched, unless --set gives a range: batch."]}');
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'model','"example"');
INSERT INTO "study_user_attributes" VALUES(2,1,'label','null');
INSERT INTO "study_user_attributes" VALUES(3,1,'runtime','"example"');
INSERT INTO "study_user_attributes" VALUES(4,1,'device','{"cpu": "AMD EPYC", "machine": "x86_64", "system": "Linux", "isa": "avx2", "cores": 2, "memory_gib": 23.5, "disk": "ext4"}');
INSERT INTO "study_user_attributes" VALUES(5,1,'budget','{"memory_bytes": null, "max_kl": null, "context": 2048}');
INSERT INTO "study_user_attributes" VALUES(6,1,'objective','{"name": "speed", "min_tokens_per_s": null}');
INSERT INTO "study_user_attributes" VALUES(7,1,'version','"0.1.0"');
INSERT INTO "study_user_attributes" VALUES(8,1,'schema_version','1');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'rate_index',1.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 2}}');
INSERT INTO "trial_params" VALUES(2,1,'skip_index',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(3,2,'rate_index',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 2}}');
INSERT INTO "trial_params" VALUES(4,2,'skip_index',1.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(5,3,'rate_index',2.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 2}}');
INSERT INTO "trial_params" VALUES(6,3,'skip_index',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(7,4,'rate_index',1.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 2}}');
INSERT INTO "trial_params" VALUES(8,4,'skip_index',1.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(9,5,'rate_index',2.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 2}}');
INSERT INTO "trial_params" VALUES(10,5,'skip_index',1.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'knobs','{"rate": 20, "skip": 0, "batch": ""}');
INSERT INTO "trial_user_attributes" VALUES(2,1,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(3,1,'started','1798312119.920044');
INSERT INTO "trial_user_attributes" VALUES(4,1,'result','{"outcome": "ok", "measured": {"tokens_per_s": 20.0, "peak_rss_bytes": 0, "kl": null, "latency_p99_s": null, "time_to_first_token_s": null, "figures": {"loss": 0.0}}, "deviation": null}');
INSERT INTO "trial_user_attributes" VALUES(5,2,'knobs','{"rate": 10, "skip": 1, "batch": ""}');
INSERT INTO "trial_user_attributes" VALUES(6,2,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(7,2,'started','1798312120.2834287');
INSERT INTO "trial_user_attributes" VALUES(8,2,'result','{"outcome": "wrong_answer", "detail": "its loss is 1, over the most of 0"}');
INSERT INTO "trial_user_attributes" VALUES(9,3,'knobs','{"rate": 30, "skip": 0, "batch": ""}');
INSERT INTO "trial_user_attributes" VALUES(10,3,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(11,3,'started','1798312120.6532097');
INSERT INTO "trial_user_attributes" VALUES(12,3,'result','{"outcome": "ok", "measured": {"tokens_per_s": 30.0, "peak_rss_bytes": 0, "kl": null, "latency_p99_s": null, "time_to_first_token_s": null, "figures": {"loss": 0.0}}, "deviation": null}');
INSERT INTO "trial_user_attributes" VALUES(13,4,'knobs','{"rate": 20, "skip": 1, "batch": ""}');
INSERT INTO "trial_user_attributes" VALUES(14,4,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(15,4,'started','1798312121.027716');
INSERT INTO "trial_user_attributes" VALUES(16,4,'result','{"outcome": "wrong_answer", "detail": "its loss is 1, over the most of 0"}');
INSERT INTO "trial_user_attributes" VALUES(17,5,'knobs','{"rate": 30, "skip": 1, "batch": ""}');
INSERT INTO "trial_user_attributes" VALUES(18,5,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(19,5,'started','1798312121.326912');
INSERT INTO "trial_user_attributes" VALUES(20,5,'result','{"outcome": "wrong_answer", "detail": "its loss is 1, over the most of 0"}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,2.0,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,0.0,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,3.0,'FINITE');
INSERT INTO "trial_values" VALUES(4,4,0,0.0,'FINITE');
INSERT INTO "trial_values" VALUES(5,5,0,0.0,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-26 19:08:39.920102','2026-12-26 19:08:40.225403');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-26 19:08:40.283473','2026-12-26 19:08:40.621353');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2026-12-26 19:08:40.653240','2026-12-26 19:08:40.997504');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2026-12-26 19:08:41.027748','2026-12-26 19:08:41.304437');
INSERT INTO "trials" VALUES(5,4,1,'COMPLETE','2026-12-26 19:08:41.326934','2026-12-26 19:08:41.628859');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
