import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.LongBuffer;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.kstream.Windowed;
import org.apache.kafka.streams.processor.api.FixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;
import org.apache.kafka.streams.state.WindowStore;

/**
 * Deduplicates calls, prices them, and sums them by account, model and minute.
 *
 * <p>The input is keyed by account and one aggregate holds all of an account's models, so nothing
 * is repartitioned. Arguments: brokers, input, output, state folder, rocksdb or memory, rates.
 */
public final class Meter {
    public static final class Call {
        public Response response;
    }

    public static final class Response {
        public String id, model;
        public long created;
        public Usage usage;
    }

    public static final class Usage {
        public long prompt_tokens, completion_tokens;
        public Details prompt_tokens_details;
    }

    public static final class Details {
        public long cached_tokens;
    }

    /** In billionths of a dollar for a token. */
    public record Rates(String model, long input, long cache_read, long output) {}

    private static final int SUMS = 5;
    private static final byte[] SEEN = {1};
    private static final ObjectMapper JSON =
            new ObjectMapper().disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES);
    private static final ObjectReader CALLS = JSON.readerFor(Call.class);

    private static final class FirstReport implements FixedKeyProcessor<String, Response, Response> {
        private FixedKeyProcessorContext<String, Response> context;
        private KeyValueStore<String, byte[]> seen;

        @Override
        public void init(FixedKeyProcessorContext<String, Response> context) {
            this.context = context;
            seen = context.getStateStore("seen");
        }

        @Override
        public void process(FixedKeyRecord<String, Response> record) {
            if (seen.putIfAbsent(record.value().id, SEEN) == null) {
                context.forward(record);
            }
        }
    }

    private static Response parse(String topic, byte[] bytes) {
        try {
            return CALLS.<Call>readValue(bytes).response;
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private static byte[] add(Rates[] models, Response call, byte[] before) {
        int model = 0;
        while (!models[model].model().equals(call.model)) {
            model++;
        }
        Rates rates = models[model];
        long cached = call.usage.prompt_tokens_details.cached_tokens;
        long input = call.usage.prompt_tokens - cached, output = call.usage.completion_tokens;
        long cost = input * rates.input() + cached * rates.cache_read() + output * rates.output();
        long[] added = {1, input, cached, output, cost};
        ByteBuffer after = ByteBuffer.wrap(before.clone());
        for (int sum = 0; sum < SUMS; sum++) {
            int at = (model * SUMS + sum) * Long.BYTES;
            after.putLong(at, after.getLong(at) + added[sum]);
        }
        return after.array();
    }

    private static List<KeyValue<String, String>> rows(Rates[] models, Windowed<String> key, byte[] all) {
        List<KeyValue<String, String>> rows = new ArrayList<>();
        LongBuffer sums = ByteBuffer.wrap(all).asLongBuffer();
        for (Rates rates : models) {
            String group = "{\"account\":\"" + key.key() + "\",\"model\":\"" + rates.model()
                    + "\",\"minute\":" + key.window().start() / 60_000;
            long calls = sums.get();
            String row = group + ",\"calls\":" + calls + ",\"input_tokens\":" + sums.get()
                    + ",\"cache_read_tokens\":" + sums.get() + ",\"output_tokens\":" + sums.get()
                    + ",\"cost_nanos\":" + sums.get() + "}";
            if (calls > 0) {
                rows.add(KeyValue.pair(group + "}", row));
            }
        }
        return rows;
    }

    public static void main(String[] arguments) throws IOException {
        boolean inMemory = arguments[4].equals("memory");
        Rates[] models = JSON.readValue(arguments[5], Rates[].class);
        Serde<Response> responses = Serdes.serdeFrom((topic, response) -> null, Meter::parse);
        Duration minute = Duration.ofMinutes(1), grace = Duration.ofDays(1), kept = grace.plus(minute);

        StreamsBuilder builder = new StreamsBuilder();
        builder.addStateStore(Stores.keyValueStoreBuilder(
                inMemory ? Stores.inMemoryKeyValueStore("seen") : Stores.persistentKeyValueStore("seen"),
                Serdes.String(), Serdes.ByteArray()));
        Materialized<String, byte[], WindowStore<Bytes, byte[]>> totals = Materialized.as(inMemory
                ? Stores.inMemoryWindowStore("totals", kept, minute, false)
                : Stores.persistentTimestampedWindowStore("totals", kept, minute, false));
        builder.stream(arguments[1], Consumed.with(Serdes.String(), responses)
                        .withTimestampExtractor((record, time) -> ((Response) record.value()).created * 1000))
                .processValues(FirstReport::new, "seen")
                .groupByKey()
                .windowedBy(TimeWindows.ofSizeAndGrace(minute, grace))
                .aggregate(() -> new byte[models.length * SUMS * Long.BYTES],
                        (account, call, sums) -> add(models, call, sums),
                        totals.withKeySerde(Serdes.String()).withValueSerde(Serdes.ByteArray()))
                .toStream()
                .flatMap((key, sums) -> rows(models, key, sums))
                .to(arguments[2], Produced.with(Serdes.String(), Serdes.String()));

        Properties settings = new Properties();
        settings.putAll(Map.of(
                "application.id", arguments[1] + "-meter",
                "bootstrap.servers", arguments[0],
                "state.dir", arguments[3],
                "processing.guarantee", "exactly_once_v2",
                "commit.interval.ms", "250",
                "num.stream.threads", String.valueOf(Runtime.getRuntime().availableProcessors()),
                "statestore.cache.max.bytes", String.valueOf(128 << 20),
                "consumer.max.poll.records", "5000",
                "producer.batch.size", String.valueOf(256 << 10),
                "producer.transaction.timeout.ms", "60000"));
        new KafkaStreams(builder.build(), settings).start();
    }
}
