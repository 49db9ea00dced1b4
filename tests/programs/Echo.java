import static java.nio.channels.SelectionKey.OP_ACCEPT;
import static java.nio.channels.SelectionKey.OP_READ;
import static java.nio.channels.SelectionKey.OP_WRITE;

import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.util.Collections;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;

/** The echo program of README.md: a server on a Selector, and a client on blocking channels. */
public class Echo {
    static final int CONNECTIONS = 4;
    static final int ROUNDS = 2000;

    static ByteBuffer message(int round) {
        var bytes = new byte[round % 100 == 99 ? 100_000 : 1 + round * round % 4096];
        for (int index = 0; index < bytes.length; index++) {
            bytes[index] = (byte) ((round + index) % 251);
        }
        return ByteBuffer.wrap(bytes);
    }

    static void serve(InetSocketAddress address) throws IOException {
        var selector = Selector.open();
        var listener = ServerSocketChannel.open().bind(address);
        listener.configureBlocking(false).register(selector, OP_ACCEPT);
        while (true) {
            selector.select();
            for (var key : selector.selectedKeys()) {
                if (key.isAcceptable()) {
                    listener.accept()
                            .setOption(StandardSocketOptions.TCP_NODELAY, true)
                            .configureBlocking(false)
                            .register(selector, OP_READ, ByteBuffer.allocateDirect(65536));
                } else {
                    echo(key);
                }
            }
            selector.selectedKeys().clear();
        }
    }

    static void echo(SelectionKey key) throws IOException {
        var channel = (SocketChannel) key.channel();
        var buffer = (ByteBuffer) key.attachment();
        if (key.isReadable() && channel.read(buffer) < 0) {
            channel.close();
            return;
        }
        channel.write(buffer.flip());
        key.interestOps(buffer.hasRemaining() ? OP_WRITE : OP_READ);
        buffer.compact();
    }

    static int converse(InetSocketAddress address) throws IOException {
        try (var channel = SocketChannel.open(address)) {
            channel.setOption(StandardSocketOptions.TCP_NODELAY, true);
            for (int round = 0; round < ROUNDS; round++) {
                var sent = message(round);
                var echoed = ByteBuffer.allocate(sent.remaining());
                channel.write(sent);
                while (echoed.hasRemaining() && channel.read(echoed) >= 0) {}
                if (!echoed.flip().equals(sent.rewind())) {
                    throw new IOException("round " + round + " differs");
                }
            }
            if (channel.shutdownOutput().read(ByteBuffer.allocate(1)) >= 0) {
                throw new IOException("bytes after the last echo");
            }
            return ROUNDS;
        }
    }

    public static void main(String[] arguments) throws Exception {
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[1]));
        if (arguments[0].equals("server")) {
            serve(address);
        }
        var threads = Executors.newCachedThreadPool();
        Callable<Integer> conversation = () -> converse(address);
        var results = threads.invokeAll(Collections.nCopies(CONNECTIONS, conversation));
        threads.shutdown();
        int echoes = 0;
        for (var result : results) {
            echoes += result.get();
        }
        System.out.println(echoes + " echoes");
    }
}
