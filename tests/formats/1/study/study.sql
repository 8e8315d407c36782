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
INSERT INTO "studies" VALUES(1,'pinfer-tune-3c60de0bf8510bcf');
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
INSERT INTO "study_system_attributes" VALUES(1,1,'pinfer-tune-screening','{"seeds": [{"threads": 1, "cluster_index": 1, "prefetch_depth": 0, "io_depth": 30, "cache_policy": "decay", "cache_window_size": 9, "merge_size": 901430, "hot_share": 0.9792375585990726, "cache_slack": 0.00739873540344595}, {"threads": 1, "cluster_index": 0, "prefetch_depth": 0, "io_depth": 2, "cache_policy": "lru", "merge_size": 145818, "hot_share": 0.218493889956074, "cache_slack": 0.0018553009278794589}, {"threads": 1, "cluster_index": 1, "prefetch_depth": 0, "io_depth": 2, "cache_policy": "decay", "cache_window_size": 9, "merge_size": 901430, "hot_share": 0.9792375585990726, "cache_slack": 0.00739873540344595}, {"threads": 1, "cluster_index": 0, "prefetch_depth": 0, "io_depth": 20, "cache_policy": "lru", "merge_size": 145818, "hot_share": 0.218493889956074, "cache_slack": 0.0018553009278794589}, {"threads": 1, "cluster_index": 0, "prefetch_depth": 0, "io_depth": 16, "cache_policy": "decay", "cache_window_size": 10, "merge_size": 901430, "hot_share": 0.9792375585990726, "cache_slack": 0.00739873540344595}, {"threads": 1, "cluster_index": 1, "prefetch_depth": 0, "io_depth": 2, "cache_policy": "decay", "cache_window_size": 4, "merge_size": 53989, "hot_share": 0.4956304233883704, "cache_slack": 0.05867481169378811}, {"threads": 1, "cluster_index": 0, "prefetch_depth": 0, "io_depth": 2, "cache_policy": "decay", "cache_window_size": 10, "merge_size": 901430, "hot_share": 0.9792375585990726, "cache_slack": 0.00739873540344595}, {"threads": 1, "cluster_index": 1, "prefetch_depth": 0, "io_depth": 16, "cache_policy": "decay", "cache_window_size": 4, "merge_size": 53989, "hot_share": 0.4956304233883704, "cache_slack": 0.05867481169378811}, {"threads": 1, "cluster_index": 1, "prefetch_depth": 3, "io_depth": 30, "cache_policy": "decay", "cache_window_size": 9, "merge_size": 901430, "prefetch_share": 0.6002986167568282, "hot_share": 0.9792375585990726, "cache_slack": 0.00739873540344595}, {"threads": 1, "cluster_index": 0, "prefetch_depth": 1, "io_depth": 2, "cache_policy": "decay", "cache_window_size": 11, "merge_size": 75899, "prefetch_share": 0.08693555764417614, "hot_share": 0.5, "cache_slack": 0.001}, {"threads": 1, "cluster_index": 1, "prefetch_depth": 3, "io_depth": 2, "cache_policy": "decay", "cache_window_size": 9, "merge_size": 901430, "prefetch_share": 0.6002986167568282, "hot_share": 0.9792375585990726, "cache_slack": 0.00739873540344595}, {"threads": 1, "cluster_index": 0, "prefetch_depth": 1, "io_depth": 16, "cache_policy": "decay", "cache_window_size": 11, "merge_size": 75899, "prefetch_share": 0.08693555764417614, "hot_share": 0.5, "cache_slack": 0.001}, {"threads": 1, "cluster_index": 1, "prefetch_depth": 1, "io_depth": 16, "cache_policy": "decay", "cache_window_size": 9, "merge_size": 270914, "prefetch_share": 0.18763483836555925, "hot_share": 0.9792375585990726, "cache_slack": 0.00739873540344595}, {"threads": 1, "cluster_index": 0, "prefetch_depth": 2, "io_depth": 2, "cache_policy": "lru", "merge_size": 86933, "prefetch_share": 0.3587579207077427, "hot_share": 0.4193434314207244, "cache_slack": 0.004097146534417084}, {"threads": 1, "cluster_index": 1, "prefetch_depth": 1, "io_depth": 2, "cache_policy": "decay", "cache_window_size": 9, "merge_size": 270914, "prefetch_share": 0.18763483836555925, "hot_share": 0.9792375585990726, "cache_slack": 0.00739873540344595}, {"threads": 1, "cluster_index": 0, "prefetch_depth": 2, "io_depth": 16, "cache_policy": "lru", "merge_size": 86933, "prefetch_share": 0.3587579207077427, "hot_share": 0.4193434314207244, "cache_slack": 0.004097146534417084}], "configs": 1686, "elapsed_s": 1.8029198050001014, "curve": []}');
INSERT INTO "study_system_attributes" VALUES(2,1,'pinfer-tune-spent c3ad7cfeeef91fa1','0');
INSERT INTO "study_system_attributes" VALUES(3,1,'pinfer-tune-result','{"schema_version": 1, "model": "example/moe", "label": null, "device": {"cpu": "Intel(R) Xeon(R) Processor @ 2.00GHz", "machine": "x86_64", "system": "Linux", "isa": "avx2", "cores": 2, "memory_bytes": 25273536512}, "backend": "native", "store": {"weights": "4a8acf33fb4b4fad", "quant": "f16", "record": "tile", "folder": "stores", "order": "original", "conversion": {"share": 1.0, "error": 0.0}}, "profile": "profile-22cad2477242dd20.npz", "budget": {"memory_bytes": 1073741824, "max_kl": 0.0, "max_error": 0.0, "context": 64}, "params": {"cluster_size": 64, "cache_size": 36864, "hot_neuron_threshold": 0.9, "prefetch_depth": 2, "prefetch_quota": 0, "cache_policy": "lru", "cache_window_size": 16, "io_depth": 8, "merge_size": 262144, "threads": 2, "chunk_size": 64, "selector": "router", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "force_full_precision_layers": []}, "memory": {"process_bytes": 60817408, "weights_bytes": 90112, "kv_cache_bytes": 24576, "scratch_bytes": 6673768, "hot_bytes": 86016, "cache_bytes": 36864}, "measured": {"tokens_per_s": 4058.6155958257414, "peak_rss_bytes": 63455232, "kl": 0.0, "top1_agreement": 1.0, "perplexity_change": 0.0, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 192, "latency_p99_s": 0.0004716087124254605, "time_to_first_token_s": null, "time_split": {"compute": 0.16943468548856028, "storage_wait": 0.0, "overhead": 0.8305653145114398, "python": 0.8215957842246199}}, "default": {"tokens_per_s": 4058.6155958257414, "peak_rss_bytes": 63455232, "kl": null, "top1_agreement": null, "perplexity_change": null, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 192, "latency_p99_s": 0.0004716087124254605, "time_to_first_token_s": null, "time_split": {"compute": 0.16943468548856028, "storage_wait": 0.0, "overhead": 0.8305653145114398, "python": 0.8215957842246199}, "params": {"cluster_size": 64, "cache_size": 36864, "hot_neuron_threshold": 0.9, "prefetch_depth": 2, "prefetch_quota": 0, "cache_policy": "lru", "cache_window_size": 16, "io_depth": 8, "merge_size": 262144, "threads": 2, "chunk_size": 64, "selector": "router", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "force_full_precision_layers": []}}, "speedup": {"ratio": 1.0, "low": 1.0, "high": 1.0, "pairs": 0}, "search": {"trials": 4, "failed_trials": 0, "elapsed_s": 52.1, "seed": 0, "unproven": {"ratio": 1.0833954860129513, "low": 0.7937577985069646, "high": 1.4787203115623189, "pairs": 8}, "objective": "speed", "min_tokens_per_s": null, "over_min_speed": null, "confirmed": true, "interrupted": false, "study": "pinfer-tune-3c60de0bf8510bcf"}, "calibration": null, "selector_layers": [], "notes": []}');
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL,
	study_id INTEGER,
	"key" VARCHAR(512),
	value_json TEXT,
	PRIMARY KEY (study_user_attribute_id),
	UNIQUE (study_id, "key"),
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'model','"example/moe"');
INSERT INTO "study_user_attributes" VALUES(2,1,'label','null');
INSERT INTO "study_user_attributes" VALUES(3,1,'quant','"f16"');
INSERT INTO "study_user_attributes" VALUES(4,1,'device','{"cpu": "Intel(R) Xeon(R) Processor @ 2.00GHz", "machine": "x86_64", "system": "Linux", "isa": "avx2", "cores": 2, "memory_gib": 23.5, "disk": "ext4"}');
INSERT INTO "study_user_attributes" VALUES(5,1,'budget','{"memory_bytes": 1073741824, "max_kl": 0.0, "max_error": 0.0, "context": 64}');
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
INSERT INTO "trial_params" VALUES(1,1,'threads',1.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 2}}');
INSERT INTO "trial_params" VALUES(2,1,'cluster_index',1.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(3,1,'prefetch_depth',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 3}}');
INSERT INTO "trial_params" VALUES(4,1,'io_depth',30.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 2, "high": 32}}');
INSERT INTO "trial_params" VALUES(5,1,'cache_policy',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["lru", "decay", "window"]}}');
INSERT INTO "trial_params" VALUES(6,1,'cache_window_size',9.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 4, "high": 64}}');
INSERT INTO "trial_params" VALUES(7,1,'merge_size',901430.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 16384, "high": 1048576}}');
INSERT INTO "trial_params" VALUES(8,1,'hot_share',9.79237558599072577258e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1.0, "log": false}}');
INSERT INTO "trial_params" VALUES(9,1,'cache_slack',0.00739873540344595,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.001, "high": 0.9, "log": true}}');
INSERT INTO "trial_params" VALUES(10,2,'threads',1.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 2}}');
INSERT INTO "trial_params" VALUES(11,2,'cluster_index',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(12,2,'prefetch_depth',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 3}}');
INSERT INTO "trial_params" VALUES(13,2,'io_depth',2.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 2, "high": 32}}');
INSERT INTO "trial_params" VALUES(14,2,'cache_policy',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["lru", "decay", "window"]}}');
INSERT INTO "trial_params" VALUES(15,2,'merge_size',145818.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 16384, "high": 1048576}}');
INSERT INTO "trial_params" VALUES(16,2,'hot_share',0.218493889956074,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1.0, "log": false}}');
INSERT INTO "trial_params" VALUES(17,2,'cache_slack',1.8553009278794588624e-03,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.001, "high": 0.9, "log": true}}');
INSERT INTO "trial_params" VALUES(18,3,'threads',1.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 2}}');
INSERT INTO "trial_params" VALUES(19,3,'cluster_index',1.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(20,3,'prefetch_depth',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 3}}');
INSERT INTO "trial_params" VALUES(21,3,'io_depth',2.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 2, "high": 32}}');
INSERT INTO "trial_params" VALUES(22,3,'cache_policy',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["lru", "decay", "window"]}}');
INSERT INTO "trial_params" VALUES(23,3,'cache_window_size',9.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 4, "high": 64}}');
INSERT INTO "trial_params" VALUES(24,3,'merge_size',901430.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 16384, "high": 1048576}}');
INSERT INTO "trial_params" VALUES(25,3,'hot_share',9.79237558599072577258e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1.0, "log": false}}');
INSERT INTO "trial_params" VALUES(26,3,'cache_slack',0.00739873540344595,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.001, "high": 0.9, "log": true}}');
INSERT INTO "trial_params" VALUES(27,4,'threads',1.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 2}}');
INSERT INTO "trial_params" VALUES(28,4,'cluster_index',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(29,4,'prefetch_depth',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 3}}');
INSERT INTO "trial_params" VALUES(30,4,'io_depth',20.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 2, "high": 32}}');
INSERT INTO "trial_params" VALUES(31,4,'cache_policy',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["lru", "decay", "window"]}}');
INSERT INTO "trial_params" VALUES(32,4,'merge_size',145818.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 16384, "high": 1048576}}');
INSERT INTO "trial_params" VALUES(33,4,'hot_share',0.218493889956074,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1.0, "log": false}}');
INSERT INTO "trial_params" VALUES(34,4,'cache_slack',1.8553009278794588624e-03,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.001, "high": 0.9, "log": true}}');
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
INSERT INTO "trial_user_attributes" VALUES(1,1,'knobs','{"cluster_size": 64, "cache_size": 36864, "hot_neuron_threshold": 0.8813, "prefetch_depth": 0, "prefetch_quota": 0, "cache_policy": "decay", "cache_window_size": 9, "io_depth": 30, "merge_size": 901430, "threads": 1, "chunk_size": 64, "selector": "router", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "force_full_precision_layers": []}');
INSERT INTO "trial_user_attributes" VALUES(2,1,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(3,1,'started','1798231879.3598773');
INSERT INTO "trial_user_attributes" VALUES(4,1,'result','{"outcome": "ok", "measured": {"tokens_per_s": 4076.4295725329043, "peak_rss_bytes": 63148032, "kl": null, "top1_agreement": null, "perplexity_change": null, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 192, "latency_p99_s": 0.0004296347900162808, "time_to_first_token_s": null, "time_split": {"compute": 0.14835549718516822, "storage_wait": 0.0, "overhead": 0.8516445028148318, "python": 0.842835126194548}}, "deviation": 0.0}');
INSERT INTO "trial_user_attributes" VALUES(5,2,'knobs','{"cluster_size": 32, "cache_size": 147456, "hot_neuron_threshold": 0.1966, "prefetch_depth": 0, "prefetch_quota": 0, "cache_policy": "lru", "cache_window_size": 16, "io_depth": 2, "merge_size": 145818, "threads": 1, "chunk_size": 64, "selector": "router", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "force_full_precision_layers": []}');
INSERT INTO "trial_user_attributes" VALUES(6,2,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(7,2,'started','1798231880.7203524');
INSERT INTO "trial_user_attributes" VALUES(8,2,'result','{"outcome": "ok", "measured": {"tokens_per_s": 3993.629495354802, "peak_rss_bytes": 63389696, "kl": null, "top1_agreement": null, "perplexity_change": null, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 192, "latency_p99_s": 0.0004408257601176048, "time_to_first_token_s": null, "time_split": {"compute": 0.1486161200193947, "storage_wait": 0.0, "overhead": 0.8513838799806053, "python": 0.8358937975770341}}, "deviation": 0.0}');
INSERT INTO "trial_user_attributes" VALUES(9,3,'knobs','{"cluster_size": 64, "cache_size": 36864, "hot_neuron_threshold": 0.8813, "prefetch_depth": 0, "prefetch_quota": 0, "cache_policy": "decay", "cache_window_size": 9, "io_depth": 2, "merge_size": 901430, "threads": 1, "chunk_size": 64, "selector": "router", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "force_full_precision_layers": []}');
INSERT INTO "trial_user_attributes" VALUES(10,3,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(11,3,'started','1798231882.0977862');
INSERT INTO "trial_user_attributes" VALUES(12,3,'result','{"outcome": "ok", "measured": {"tokens_per_s": 5888.179785761295, "peak_rss_bytes": 63320064, "kl": null, "top1_agreement": null, "perplexity_change": null, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 192, "latency_p99_s": 0.0003149298400626324, "time_to_first_token_s": null, "time_split": {"compute": 0.12990885588384704, "storage_wait": 0.0, "overhead": 0.870091144116153, "python": 0.861368664456433}}, "deviation": 0.0}');
INSERT INTO "trial_user_attributes" VALUES(13,4,'knobs','{"cluster_size": 32, "cache_size": 147456, "hot_neuron_threshold": 0.1966, "prefetch_depth": 0, "prefetch_quota": 0, "cache_policy": "lru", "cache_window_size": 16, "io_depth": 20, "merge_size": 145818, "threads": 1, "chunk_size": 64, "selector": "router", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "force_full_precision_layers": []}');
INSERT INTO "trial_user_attributes" VALUES(14,4,'host','"example"');
INSERT INTO "trial_user_attributes" VALUES(15,4,'started','1798231883.3358037');
INSERT INTO "trial_user_attributes" VALUES(16,4,'result','{"outcome": "ok", "measured": {"tokens_per_s": 5151.589961773797, "peak_rss_bytes": 63279104, "kl": null, "top1_agreement": null, "perplexity_change": null, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 192, "latency_p99_s": 0.00037467062994892334, "time_to_first_token_s": null, "time_split": {"compute": 0.12349635620263376, "storage_wait": 0.0, "overhead": 0.8765036437973662, "python": 0.862720699010629}}, "deviation": 0.0}');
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
INSERT INTO "trial_values" VALUES(1,1,0,1.35331674294843629091e+00,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,1.32582829287988213096e+00,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,1.95479209140610654671e+00,'FINITE');
INSERT INTO "trial_values" VALUES(4,4,0,1.71025472758055352429e+00,'FINITE');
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
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-25 20:51:19.360155','2026-12-25 20:51:20.672301');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-25 20:51:20.720475','2026-12-25 20:51:22.052071');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2026-12-25 20:51:22.097928','2026-12-25 20:51:23.303762');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2026-12-25 20:51:23.335896','2026-12-25 20:51:24.504601');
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
